//! The user's folders, and paths as git and other programs take them.

use std::borrow::Cow;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use bstr::{ByteSlice, ByteVec};

pub use crate::os::folders::{config_folder, state_folder};

pub trait RealPath {
    /// The absolute path with every link followed, in the form that other programs take.
    fn real_path(&self) -> io::Result<PathBuf>;
}

impl RealPath for Path {
    fn real_path(&self) -> io::Result<PathBuf> {
        let real = self.canonicalize()?;
        Ok(real.to_str().filter(|_| cfg!(windows)).and_then(without_verbatim_prefix).unwrap_or(real))
    }
}

/// Git and `cmd` refuse Windows's `\\?\` form. It is dropped from long paths too, or a path would not start with
/// its own parent; the standard library puts it back wherever it is needed.
fn without_verbatim_prefix(path: &str) -> Option<PathBuf> {
    let rest = path.strip_prefix(r"\\?\")?;
    match rest.strip_prefix(r"UNC\") {
        Some(share) => Some(format!(r"\\{share}").into()),
        None => (rest.get(1..2) == Some(":")).then(|| rest.into()),
    }
}

/// A path as git reads it, with `/` between its parts.
pub fn to_git(path: &Path) -> Cow<'_, [u8]> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if cfg!(windows) { bytes.replace(r"\", "/").into() } else { bytes.into() }
}

/// A path as text with `/` between its parts, which every system reads.
pub fn to_text(path: &Path) -> String {
    String::from_utf8_lossy(&to_git(path)).into_owned()
}

/// A path as git prints it. On Windows that is UTF-8, and elsewhere any bytes.
pub fn from_git(bytes: &[u8]) -> Cow<'_, Path> {
    bytes.to_path_lossy()
}

/// As [`from_git`], without a copy. `None` on Windows for a name that is not UTF-8, which no file there can have.
pub fn borrow_from_git(bytes: &[u8]) -> Option<&Path> {
    bytes.to_path().ok()
}

/// The reverse of [`OsString::into_encoded_bytes`], for text that has crossed a socket.
pub fn os_string(bytes: Vec<u8>) -> OsString {
    bytes.into_os_string_lossy()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_drive_or_a_share_loses_its_verbatim_prefix() {
        assert_eq!(without_verbatim_prefix(r"\\?\C:\a b\c"), Some(r"C:\a b\c".into()));
        assert_eq!(without_verbatim_prefix(r"\\?\UNC\host\share\c"), Some(r"\\host\share\c".into()));
        assert_eq!(without_verbatim_prefix(r"\\?\Volume{1}\c"), None);
    }

    #[test]
    fn a_path_goes_to_git_and_back() {
        let path = Path::new("é").join("b c");
        assert_eq!(to_git(&path), "é/b c".as_bytes());
        assert_eq!(from_git(&to_git(&path)), path);
    }
}
