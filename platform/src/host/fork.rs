//! A forked child inherits our tables and perhaps a held lock, but no GPU.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

/// Whether this process was forked after the first call. It costs no system call.
#[inline]
pub fn is_child() -> bool {
    static IS_CHILD: AtomicBool = AtomicBool::new(false);
    extern "C" fn mark_child() {
        IS_CHILD.store(true, Ordering::Relaxed);
    }
    static WATCH: Once = Once::new();
    // SAFETY: the handler only stores to an atomic, which is allowed after a fork.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(mark_child)) });
    IS_CHILD.load(Ordering::Relaxed)
}
