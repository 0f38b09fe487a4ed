//! What a turn has spent, and whether it may go on.
//!
//! This layer is pure: it reads no clock and does no I/O, so the simulation runs the same code as a node.
//! There are two rules. [`Reservations`] is the gateway's, which pays for each request before it is sent. [`Guard`]
//! is for a turn without the gateway, whose usage is known only afterwards, and [`reserve`] says how much it holds
//! back. Both count with a [`Meter`], which takes its prices from a [`Tariff`].

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod guard;
mod meter;
mod quote;
mod reservations;
mod reserve;
mod tariff;
#[cfg(test)]
mod tests;

pub use self::guard::{Decision, Guard, Stage, Verdict};
pub use self::meter::Reading;
pub(crate) use self::meter::{Meter, each_kind, fingerprint, without_cached_input};
pub use self::quote::RequestSize;
pub use self::reservations::{Answer, Charge, Decisions, Demand, Permit, Reservations, Ticket};
pub use self::reserve::wanted;
pub use self::tariff::{Extras, Tariff, Tier};

/// A rough size for a token, used only for an estimate when no request has been metered.
const BYTES_PER_TOKEN: u64 = 4;
