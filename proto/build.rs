//! Compiles the `.proto` files in Rust, so that building needs no `protoc`.

use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

const FILES: [&str; 4] =
    ["remuda/v1/admin.proto", "remuda/v1/client.proto", "remuda/v1/node.proto", "remuda/v1/overview.proto"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=remuda");
    let descriptors = protox::compile(FILES, ["."])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .build_transport(false)
        .compile_fds(descriptors)?;
    Ok(())
}
