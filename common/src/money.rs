//! Money, as integer micro-dollars.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

const MICROS_PER_DOLLAR: f64 = 1e6;
/// Far above any bill, and low enough that a float still holds every micro-dollar.
const MAX_DOLLARS: f64 = 1e9;

/// An amount that is never negative. Sums saturate, and so do differences, at zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Usd(u64);

#[derive(Debug, thiserror::Error)]
#[error("expected an amount of dollars from 0 to 1000000000, such as 0.50")]
pub struct InvalidUsd;

impl Usd {
    pub const ZERO: Self = Self(0);

    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    pub fn from_dollars(dollars: f64) -> Result<Self, InvalidUsd> {
        if (0.0..=MAX_DOLLARS).contains(&dollars) {
            Ok(Self((dollars * MICROS_PER_DOLLAR).round() as u64))
        } else {
            Err(InvalidUsd)
        }
    }

    /// Reads the API's signed field.
    pub fn from_wire(micros: i64) -> Result<Self, InvalidUsd> {
        u64::try_from(micros).map(Self).map_err(|_| InvalidUsd)
    }

    pub fn to_wire(self) -> i64 {
        i64::try_from(self.0).unwrap_or(i64::MAX)
    }

    pub const fn micros(self) -> u64 {
        self.0
    }

    /// For display and JSON only; never add these up.
    pub fn dollars(self) -> f64 {
        self.0 as f64 / MICROS_PER_DOLLAR
    }

    pub const fn times(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

impl Add for Usd {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Usd {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Usd {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Usd {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

impl FromStr for Usd {
    type Err = InvalidUsd;

    fn from_str(text: &str) -> Result<Self, InvalidUsd> {
        Self::from_dollars(text.trim().trim_start_matches('$').parse().map_err(|_| InvalidUsd)?)
    }
}

impl fmt::Display for Usd {
    /// Cents, with two more places for small amounts that need them.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = if self.0 < 1_000_000 && !self.0.is_multiple_of(10_000) { 4 } else { 2 };
        f.pad(&format!("${:.places$}", self.dollars()))
    }
}

/// An amount as a configuration file writes it: `usd = 0.25`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dollars(pub Usd);

impl Serialize for Dollars {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0.dollars())
    }
}

impl<'de> Deserialize<'de> for Dollars {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Usd::from_dollars(f64::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_converted_once_and_exactly() {
        assert_eq!(Usd::from_dollars(0.00212).unwrap().micros(), 2120);
        assert_eq!("$0.50".parse::<Usd>().unwrap().micros(), 500_000);
    }

    #[test]
    fn negative_and_non_finite_amounts_are_refused() {
        for text in ["-1", "NaN", "inf", "1e30", "", "1,50"] {
            assert!(text.parse::<Usd>().is_err(), "{text}");
        }
    }

    #[test]
    fn small_amounts_keep_their_places() {
        let shown = [2120, 500_000, 51_234_567].map(|micros| Usd::from_micros(micros).to_string());
        assert_eq!(shown, ["$0.0021", "$0.50", "$51.23"]);
    }
}
