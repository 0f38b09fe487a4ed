//! What a turn has spent, and whether it may go on.
//!
//! This layer is pure: it reads no clock and does no I/O, so the simulation runs the same code as a node.
//! [`Guard`] makes every decision. It counts with a [`Meter`], which takes its prices from a [`Tariff`],
//! and the arithmetic of how much to hold back is in [`reserve`].

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod guard;
mod meter;
mod reserve;
mod tariff;

pub use self::guard::{Decision, Guard, Stage, Verdict};
pub use self::meter::Reading;
pub(crate) use self::meter::{Meter, each_kind, fingerprint};
pub use self::reserve::wanted;
pub use self::tariff::Tariff;
