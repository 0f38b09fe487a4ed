//! Brings many small bundles into a repository as one pack. One at a time, each would cost a process and leave a
//! pack, and every later git command would open them all.

use std::fs;
use std::path::Path;

use ring::digest;

use super::bundle::is_sha256;
use super::{Repository, scratch};
use crate::exit::{Failure, Result};

const PACK_SIGNATURE: &[u8] = b"PACK\0\0\0\x02";

/// A bundle that is held in memory.
pub(crate) struct SmallBundle<'a> {
    pub tip: &'a str,
    pub bytes: &'a [u8],
}

struct Parts<'a> {
    prerequisites: Vec<&'a str>,
    object_count: u32,
    objects: &'a [u8],
}

fn checksum_of(id: &str) -> &'static digest::Algorithm {
    if is_sha256(id) { &digest::SHA256 } else { &digest::SHA1_FOR_LEGACY_USE_ONLY }
}

impl<'a> SmallBundle<'a> {
    /// See gitformat-bundle(5) and gitformat-pack(5).
    fn parts(&self) -> Option<Parts<'a>> {
        let (header, pack) = self.bytes.split_at(self.bytes.windows(2).position(|pair| pair == b"\n\n")? + 2);
        let (count, rest) = pack.strip_prefix(PACK_SIGNATURE)?.split_first_chunk()?;
        let objects = rest.get(..rest.len().checked_sub(checksum_of(self.tip).output_len())?)?;
        let id = |line: &'a [u8]| str::from_utf8(line.strip_prefix(b"-")?.get(..self.tip.len())?).ok();
        let prerequisites = header.split(|&byte| byte == b'\n').filter_map(id).collect();
        Some(Parts { prerequisites, object_count: u32::from_be_bytes(*count), objects })
    }
}

/// A pack's objects refer to one another by distance or by id, so they can be put end to end.
fn joined(parts: &[Parts<'_>], checksum: &'static digest::Algorithm) -> Option<Vec<u8>> {
    let count = parts.iter().try_fold(0_u32, |count, part| count.checked_add(part.object_count))?;
    let mut pack = [PACK_SIGNATURE, &count.to_be_bytes()].concat();
    parts.iter().for_each(|part| pack.extend_from_slice(part.objects));
    pack.extend_from_slice(digest::digest(checksum, &pack).as_ref());
    Some(pack)
}

impl Repository {
    /// `bundles` are in the order in which they were made.
    pub(crate) fn unbundle_together(&self, bundles: &[SmallBundle<'_>]) -> Result<()> {
        let Some(first) = bundles.first() else { return Ok(()) };
        let damaged = || Failure::failed("a bundle from the controller is damaged");
        let parts: Vec<_> =
            bundles.iter().map(SmallBundle::parts).collect::<Option<_>>().ok_or_else(damaged)?;
        // Each later bundle builds on those before it.
        if self.has_commits(parts[0].prerequisites.iter().copied())?.contains(&false) {
            return Err(Failure::usage(
                "this repository lacks the run's base; fetch the run in the one that it ran on",
            ));
        }
        let pack = joined(&parts, checksum_of(first.tip)).ok_or_else(damaged)?;
        // Git cannot index a pack that holds the base of a delta twice, as when one step undoes another.
        self.add_pack(&pack).or_else(|_| self.git(&["unpack-objects", "-q"]).input(pack).run().map(drop))
    }

    /// It is indexed in a folder of its own, since git leaves its temporary files when it fails.
    fn add_pack(&self, pack: &[u8]) -> Result<()> {
        let packs = self.git(&["rev-parse", "--path-format=absolute", "--git-path", "objects/pack"]).run()?;
        let packs = Path::new(&packs);
        let incoming =
            tempfile::Builder::new().prefix("tmp_objdir-").tempdir_in(packs.join("..")).map_err(scratch)?;
        let index = self.git(&["index-pack", "--stdin", "--fix-thin"]).arg(incoming.path().join("new.pack"));
        let printed = index.input(pack).run()?;
        let name = printed.split_whitespace().last().unwrap_or_default();
        // Git takes a pack to be there once its index is.
        for kind in ["pack", "idx"] {
            let made = incoming.path().join("new").with_extension(kind);
            fs::rename(made, packs.join(format!("pack-{name}.{kind}"))).map_err(scratch)?;
        }
        Ok(())
    }
}
