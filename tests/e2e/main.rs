//! End-to-end tests of the `remuda` binary. They are one test binary, because each one costs a link.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod chart;
mod clients;
mod dashboard;
mod drafting;
mod limits;
mod money;
mod review;
mod support;
mod switching;
mod systemd;
mod telemetry;
mod web;
mod webhooks;
