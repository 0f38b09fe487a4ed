//! Starting this program on a pseudoconsole, which the standard library cannot do.

use std::ffi::OsStr;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::io::{AsRawHandle, BorrowedHandle, OwnedHandle};
use std::{io, ptr};

use windows_sys::Win32::Foundation::{HANDLE_FLAG_INHERIT, SetHandleInformation};
use windows_sys::Win32::System::Threading::{
    CREATE_NO_WINDOW, CreateProcessW, DeleteProcThreadAttributeList, EXTENDED_STARTUPINFO_PRESENT,
    InitializeProcThreadAttributeList, LPPROC_THREAD_ATTRIBUTE_LIST, PROC_THREAD_ATTRIBUTE_PSEUDOCONSOLE,
    PROCESS_INFORMATION, STARTF_USESTDHANDLES, STARTUPINFOEXW, UpdateProcThreadAttribute,
};

use super::console::Console;
use super::{check, own_executable, owned};

/// `argument` must need no quoting. Without `console`, the process gets one that has no window. The caller must be
/// starting nothing else, which would inherit `stdio` too.
pub(super) fn own_program(
    argument: &str,
    stdio: [BorrowedHandle<'_>; 3],
    console: Option<&Console>,
) -> io::Result<OwnedHandle> {
    let wide = |text: &OsStr| text.encode_wide().chain([0]).collect::<Vec<_>>();
    let program = wide(own_executable()?.as_os_str());
    let mut line = wide(format!("{argument} {argument}").as_ref());
    let stdio = stdio.map(|stream| stream.as_raw_handle());
    for stream in stdio {
        // SAFETY: the handle is open.
        check(unsafe { SetHandleInformation(stream, HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT) })?;
    }

    let mut attributes = Attributes::new(console)?;
    let mut startup = STARTUPINFOEXW { lpAttributeList: attributes.list(), ..STARTUPINFOEXW::default() };
    let basic = &mut startup.StartupInfo;
    basic.cb = size_of::<STARTUPINFOEXW>() as u32;
    basic.dwFlags = STARTF_USESTDHANDLES;
    [basic.hStdInput, basic.hStdOutput, basic.hStdError] = stdio;
    let flags = EXTENDED_STARTUPINFO_PRESENT | if console.is_some() { 0 } else { CREATE_NO_WINDOW };
    let mut started = PROCESS_INFORMATION::default();
    // SAFETY: both texts end in a NUL, and the line is writable, as it must be. Null keeps this process's security,
    // variables and directory. All that `startup` points to outlives the call, which fills `started` with new handles.
    unsafe {
        check(CreateProcessW(
            program.as_ptr(),
            line.as_mut_ptr(),
            ptr::null(),
            ptr::null(),
            true.into(),
            flags,
            ptr::null(),
            ptr::null(),
            (&raw const startup).cast(),
            &raw mut started,
        ))?;
        drop(owned(started.hThread));
        owned(started.hProcess)
    }
}

/// A list of attributes that is initialised. It is made of words, since it holds pointers.
struct Attributes(Vec<usize>);

impl Attributes {
    fn new(console: Option<&Console>) -> io::Result<Self> {
        let mut bytes = 0;
        // SAFETY: given null, the call only writes the size that it needs, and fails.
        unsafe { InitializeProcThreadAttributeList(ptr::null_mut(), 1, 0, &raw mut bytes) };
        let mut words = vec![0_usize; bytes.div_ceil(size_of::<usize>())];
        // SAFETY: `words` has that size.
        check(unsafe { InitializeProcThreadAttributeList(words.as_mut_ptr().cast(), 1, 0, &raw mut bytes) })?;
        let mut attributes = Self(words);
        if let Some(Console { handle, .. }) = console {
            let (name, value) = (PROC_THREAD_ATTRIBUTE_PSEUDOCONSOLE as usize, *handle as *const _);
            // SAFETY: the list has room for one attribute. This one's value is the handle itself, and no pointer to it.
            check(unsafe {
                UpdateProcThreadAttribute(
                    attributes.list(),
                    0,
                    name,
                    value,
                    size_of_val(handle),
                    ptr::null_mut(),
                    ptr::null(),
                )
            })?;
        }
        Ok(attributes)
    }

    fn list(&mut self) -> LPPROC_THREAD_ATTRIBUTE_LIST {
        self.0.as_mut_ptr().cast()
    }
}

impl Drop for Attributes {
    fn drop(&mut self) {
        // SAFETY: the list was initialised, and nothing uses it afterwards.
        unsafe { DeleteProcThreadAttributeList(self.list()) };
    }
}
