//! Reading and creating the files that a user names.

use std::fs;
use std::io::{self, Read, Write};
use std::path::Path;

use remuda_common::limits::PLAN_BYTES;
use remuda_common::text;

use crate::exit::{Failure, Result};

/// Reads one byte more than is allowed, so that a larger source is refused without reading it all.
fn read_bounded(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(PLAN_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(crate) fn read_prompt_from_stdin() -> Result<String> {
    let bytes = read_bounded(io::stdin().lock())
        .map_err(|cause| Failure::usage(format!("cannot read stdin: {cause}")))?;
    if bytes.len() > PLAN_BYTES {
        return Err(Failure::usage(
            "a prompt is at most 8 MiB; put the rest in a file for the agent to read",
        ));
    }
    text::decode(&bytes).map_err(|cause| Failure::usage(format!("stdin: {cause}")))
}

pub(crate) fn read(path: &Path, what: &str) -> Result<Vec<u8>> {
    match fs::File::open(path).and_then(read_bounded) {
        Ok(bytes) if bytes.len() > PLAN_BYTES => {
            Err(Failure::usage(format!("{}: a {what} is at most 8 MiB; split it", path.display())))
        }
        read => read.map_err(|cause| {
            Failure::usage(format!("cannot read the {what} {}: {cause}; check the path", path.display()))
        }),
    }
}

pub(crate) fn read_text(path: &Path, what: &str) -> Result<String> {
    text::decode(&read(path, what)?).map_err(|cause| Failure::usage(format!("{}: {cause}", path.display())))
}

/// Makes its folder too, and never replaces a file.
pub(crate) fn create(path: &Path, text: &str) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    fs::File::create_new(path)?.write_all(text.as_bytes())
}
