//! A forked child inherits our tables and perhaps a held lock, but no GPU. It must touch neither.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Result};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// Fails in a process that was forked after the first call. Call it before taking any lock.
#[inline]
pub fn require_parent() -> Result<()> {
    extern "C" fn mark_child() {
        IS_CHILD.store(true, Ordering::Relaxed);
    }
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the handler only stores to an atomic, which is allowed after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(mark_child)) };
    });
    if IS_CHILD.load(Ordering::Relaxed) {
        return Err(Error::Forked);
    }
    Ok(())
}
