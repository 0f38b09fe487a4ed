//! Reading a file that a provider wrote, and could have swapped for something else.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use remuda_common::failure::{Category, Failure};
use remuda_common::limits::OUTPUT_BYTES;

#[cfg(unix)]
use super::unix::{identity_at, identity_of, open_unfollowed};
#[cfg(windows)]
use super::windows::files::{identity_at, identity_of, open_unfollowed};

pub(crate) fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    read_with(path, open)
}

/// Never follows a link, and never waits for a FIFO's writer.
pub(crate) fn open(path: &Path) -> Option<File> {
    open_unfollowed(path)
}

fn read_with(path: &Path, open: impl FnOnce(&Path) -> Option<File>) -> Result<Vec<u8>, Failure> {
    let unusable = Failure::new(Category::ProviderRuntime);
    let before = identity_at(path).ok_or(unusable)?;
    let file = open(path).ok_or(unusable)?;
    if [identity_of(&file), identity_at(path)].iter().any(|now| now.as_ref() != Some(&before)) {
        return Err(unusable);
    }
    let mut content = Vec::new();
    file.take(OUTPUT_BYTES as u64 + 1).read_to_end(&mut content).map_err(|_| unusable)?;
    if content.len() > OUTPUT_BYTES { Err(Category::OutputLimit.into()) } else { Ok(content) }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_regular_file_is_read() {
        let directory = tempfile::tempdir().unwrap();
        let [real, link, fifo, missing] =
            ["real", "link", "fifo", "missing"].map(|name| directory.path().join(name));
        fs::write(&real, "answer").unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert_eq!(read(&real).unwrap(), b"answer");
        for path in [&link, &fifo, &missing, directory.path(), Path::new("/dev/null")] {
            assert_eq!(read(path), Err(Category::ProviderRuntime.into()), "{path:?}");
        }
        assert!(open(&link).is_none() && open(&fifo).is_some());
    }

    #[test]
    fn a_file_swapped_around_the_open_fails() {
        let directory = tempfile::tempdir().unwrap();
        let [path, other, aside] = ["path", "other", "aside"].map(|name| directory.path().join(name));
        fs::write(&path, "answer").unwrap();
        fs::write(&other, "forged").unwrap();
        assert!(read_with(&path, |_| open(&other)).is_err());
        let swap_afterwards = |path: &Path| {
            let file = open(path);
            fs::rename(path, &aside).and_then(|()| fs::rename(&other, path)).unwrap();
            file
        };
        assert!(read_with(&path, swap_afterwards).is_err());
    }

    #[test]
    fn at_most_16_mib_is_read_even_if_the_file_grows() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(OUTPUT_BYTES as u64).unwrap();
        assert_eq!(read(file.path()).unwrap().len(), OUTPUT_BYTES);
        let grow = |path: &Path| file.as_file().set_len(OUTPUT_BYTES as u64 + 1).ok().and(open(path));
        assert_eq!(read_with(file.path(), grow).err(), Some(Category::OutputLimit.into()));
    }
}
