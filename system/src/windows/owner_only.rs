//! A security descriptor that lets in this process's user and nobody else.

use std::ffi::OsStr;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::io::{AsRawHandle, BorrowedHandle, FromRawHandle, OwnedHandle};
use std::path::Path;
use std::{io, ptr, slice};

use windows_sys::Win32::Foundation::{ERROR_SUCCESS, HLOCAL, LocalFree};
use windows_sys::Win32::Security::Authorization::{
    ConvertSidToStringSidW, ConvertStringSecurityDescriptorToSecurityDescriptorW, GetSecurityInfo,
    SDDL_REVISION_1, SE_KERNEL_OBJECT,
};
use windows_sys::Win32::Security::{
    DACL_SECURITY_INFORMATION, GetTokenInformation, OWNER_SECURITY_INFORMATION, PSID, SECURITY_ATTRIBUTES,
    SetFileSecurityW, TOKEN_QUERY, TOKEN_USER, TokenUser,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};
use windows_sys::core::BOOL;

/// Memory that a system call allocated for its caller.
struct Allocation(HLOCAL);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a call that documents `LocalFree` for it, and this is its only owner.
        unsafe { LocalFree(self.0) };
    }
}

pub(super) struct OwnerOnly(Allocation);

impl OwnerOnly {
    pub(super) fn new() -> io::Result<Self> {
        let user = current_user()?;
        // The user owns it, inherits nothing from above (`P`), has all rights (`FA`) and passes them down (`OICI`).
        let text = wide(format!("O:{user}D:P(A;OICI;FA;;;{user})").as_ref());
        let mut descriptor = ptr::null_mut();
        // SAFETY: `text` ends in a NUL, and the call writes one pointer to `descriptor`.
        check(unsafe {
            ConvertStringSecurityDescriptorToSecurityDescriptorW(
                text.as_ptr(),
                SDDL_REVISION_1,
                &raw mut descriptor,
                ptr::null_mut(),
            )
        })?;
        Ok(Self(Allocation(descriptor)))
    }

    /// Replaces the access list of a file or a folder.
    pub(super) fn protect(&self, path: &Path) -> io::Result<()> {
        // The canonical form may be longer than 260 characters.
        let path = wide(path.canonicalize()?.as_os_str());
        // SAFETY: `path` ends in a NUL, and the descriptor lives as long as `self`.
        check(unsafe { SetFileSecurityW(path.as_ptr(), DACL_SECURITY_INFORMATION, self.0.0) })
    }

    /// For making an object. It points into `self`.
    pub(super) fn attributes(&self) -> SECURITY_ATTRIBUTES {
        SECURITY_ATTRIBUTES {
            nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
            lpSecurityDescriptor: self.0.0,
            bInheritHandle: 0,
        }
    }
}

/// Whether this process's user owns the object. Only an administrator can make one in another user's name.
pub(super) fn is_ours(object: BorrowedHandle<'_>) -> io::Result<bool> {
    let (mut owner, mut descriptor) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the handle is open, and the call writes one pointer to each of `owner` and `descriptor`.
    let status = unsafe {
        GetSecurityInfo(
            object.as_raw_handle(),
            SE_KERNEL_OBJECT,
            OWNER_SECURITY_INFORMATION,
            &raw mut owner,
            ptr::null_mut(),
            ptr::null_mut(),
            ptr::null_mut(),
            &raw mut descriptor,
        )
    };
    if status != ERROR_SUCCESS {
        return Err(io::Error::from_raw_os_error(status.cast_signed()));
    }
    let _descriptor = Allocation(descriptor);
    // SAFETY: `owner` points into the descriptor, which is still allocated.
    Ok(!owner.is_null() && unsafe { text_of(owner) }? == current_user()?)
}

/// The user's security identifier, as text.
fn current_user() -> io::Result<String> {
    let mut token = ptr::null_mut();
    // SAFETY: the call writes one handle to `token`.
    check(unsafe { OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &raw mut token) })?;
    // SAFETY: the handle is new, and nothing else owns it.
    let token = unsafe { OwnedHandle::from_raw_handle(token) };
    // Room for a `TOKEN_USER` and the longest identifier, which has 68 bytes, aligned for the former.
    let mut buffer = [0_u64; 16];
    let (start, size, mut written) = (buffer.as_mut_ptr(), size_of_val(&buffer) as u32, 0);
    // SAFETY: the call writes at most `size` bytes to `buffer`.
    check(unsafe {
        GetTokenInformation(token.as_raw_handle(), TokenUser, start.cast(), size, &raw mut written)
    })?;
    // SAFETY: the buffer now starts with a `TOKEN_USER`, whose identifier lies later in the same buffer.
    unsafe { text_of((*start.cast::<TOKEN_USER>()).User.Sid) }
}

/// # Safety
///
/// `identifier` must point to a valid security identifier.
unsafe fn text_of(identifier: PSID) -> io::Result<String> {
    let mut text = ptr::null_mut();
    // SAFETY: the caller vouches for `identifier`, and the call writes one pointer to `text`.
    check(unsafe { ConvertSidToStringSidW(identifier, &raw mut text) })?;
    let _text = Allocation(text.cast());
    // SAFETY: the text ends in a NUL, and nothing past that is read.
    let units =
        unsafe { slice::from_raw_parts(text, (0..).take_while(|&index| *text.add(index) != 0).count()) };
    Ok(String::from_utf16_lossy(units))
}

fn wide(text: &OsStr) -> Vec<u16> {
    text.encode_wide().chain([0]).collect()
}

fn check(succeeded: BOOL) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
