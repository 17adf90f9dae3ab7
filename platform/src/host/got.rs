//! Patches a loaded library's GOT entries, to redirect the functions that it imports.

use std::sync::atomic::{AtomicUsize, Ordering};

use libloading::os::unix::Library;
use plt_rs::{DynamicLibrary, collect_modules};

use super::libraries::open_loaded;

pub struct Import {
    slot: &'static AtomicUsize,
    /// The function that the library would call, had we left it alone.
    pub original: usize,
}

impl Import {
    /// Finds the slot and makes it writable. Nothing is redirected yet.
    pub fn find(file_name: &str, function: &str) -> Option<Self> {
        let module = collect_modules()
            .into_iter()
            .find(|module| module.name().rsplit('/').next() == Some(file_name))?;
        let (base, library) = (module.addr(), open_loaded(module.name())?);
        let end = module.load_headers().map(|it| it.virtual_addr() + it.memory_size()).max()?;
        let offset = DynamicLibrary::initialize(module).ok()?.try_find_function(function)?.r_offset;
        let address = base + offset as usize;

        // The page stays writable, unlike with `plt_rs::patch`: the linker fills its other slots lazily.
        let page = address - address % rustix::param::page_size();
        // SAFETY: the page is one of the library's data pages, and it only gains a permission.
        if unsafe { libc::mprotect(page as _, 1, libc::PROT_READ | libc::PROT_WRITE) } != 0 {
            return None;
        }
        // SAFETY: the slot is an aligned word, in a library that is never closed.
        let slot = unsafe { AtomicUsize::from_ptr(address as _) };
        let mut original = slot.load(Ordering::Relaxed);
        // Until its first call a slot points at a stub in the library, which would overwrite it.
        if (base..base + end).contains(&original) {
            let address_in = |scope: &Library| {
                // SAFETY: only the symbol's address is taken.
                unsafe { scope.get::<usize>(function) }.ok().map(|symbol| *symbol)
            };
            original = address_in(&Library::this()).or_else(|| address_in(&library))?;
        }
        library.into_raw();
        Some(Self { slot, original })
    }

    /// # Safety
    /// `function` must have the imported function's signature, and keep its promises.
    pub unsafe fn point_at(&self, function: usize) {
        self.slot.store(function, Ordering::Release);
    }
}
