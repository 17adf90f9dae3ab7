//! Which allocator is in use, and which there are.

use super::page::{Page, Row, size};

data! {
    pub struct Allocator {
        pub name: &'static str,
        pub purpose: &'static str,
        /// Why this machine cannot run it, if it cannot.
        pub unsupported: Option<String>,
    }

    /// The result of `use_allocator()`. Only `%vram allocator` with no name lists the variants.
    pub struct Allocators {
        pub current: &'static str,
        pub vram_limit: Option<u64>,
        pub variants: Vec<Allocator>,
        pub notes: Vec<String>,
    }
}
parts!(Allocator);
result!(Allocators);

impl Allocators {
    fn page(&self) -> Page {
        let mut page = Page::default();
        let limit = self.vram_limit.map(|bytes| format!(", up to {} of VRAM", size(bytes)));
        let limit = limit.unwrap_or_default();
        page.heading(format!("New tensors use the {} allocator{limit}", self.current));
        page.rows(self.variants.iter().map(|variant| {
            let row = Row::text(format!("{}: {}", variant.name, variant.purpose));
            row.detail(variant.unsupported.as_ref().map(|reason| format!("not here: {reason}")))
        }));
        page.notes(&self.notes);
        page
    }
}
