//! What the turn layer's tests share.

use proptest::test_runner::{Config, RngSeed};

pub(crate) fn seeded() -> Config {
    Config { cases: 128, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
