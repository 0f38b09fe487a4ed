//! Keeps the allocator from hoarding memory.

#![allow(unsafe_code)]

/// By default glibc gives each thread an arena, up to eight for each core, and each arena keeps the
/// most that it ever held. The store's work moves between threads, so a busy controller would double.
/// Small allocations still come from each thread's own cache, without a lock.
///
/// Call it before any thread starts. An operator's own `MALLOC_ARENA_MAX` stands.
pub(crate) fn use_one_arena() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        // SAFETY: it takes no pointers, and no other thread is allocating.
        unsafe { nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1) };
    }
}
