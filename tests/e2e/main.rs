//! End-to-end tests of the `remuda` binary. They are one test binary, because each one costs a link.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod agents;
mod billing;
mod chart;
mod clients;
mod dashboard;
mod delivery;
mod drafting;
mod failover;
mod faults;
mod fleet;
mod formats;
mod grpcurl;
mod isolation;
mod layers;
mod limits;
mod local;
mod money;
mod plans;
mod python_client;
mod release;
mod repositories;
mod reruns;
mod review;
mod security;
mod self_test;
mod simulation;
mod steering;
mod support;
mod switching;
mod systemd;
mod telemetry;
mod turns;
mod web;
mod webhooks;
