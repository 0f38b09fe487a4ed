//! Remuda's gRPC API.
