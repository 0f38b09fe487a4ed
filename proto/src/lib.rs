//! Remuda's gRPC API. The `.proto` files in this crate are its reference.
//!
//! Messages gain fields in later releases, so build them with `..Default::default()`.

#![forbid(unsafe_code)]

/// Package `remuda.v1`.
#[allow(clippy::all, clippy::unwrap_used, unreachable_pub, reason = "generated code")]
pub mod v1 {
    tonic::include_proto!("remuda.v1");
}

/// The encoded `FileDescriptorSet` of the whole API, as server reflection serves it.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
