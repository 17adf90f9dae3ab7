//! From an object's address to its node number.
//!
//! Each page of the heap has a bit for every place where an object could start, and a list of the
//! nodes of those that do. Neighbours stay together, so a lookup seldom misses the cache, and a page
//! that is mostly strings costs little.

use rustc_hash::FxHashMap;

use super::Node;

/// No two objects that the walk numbers have keys closer than this.
const GRANULE: usize = 32;
const SLOTS: usize = u128::BITS as usize;
/// Pages are filed this many at a time, which keeps the table of them in the cache.
const RUN_PAGES: usize = 16;
const RUN: usize = GRANULE * SLOTS * RUN_PAGES;
/// What a page usually comes to.
const FIRST_CAPACITY: usize = 14;

#[derive(Default)]
pub struct Page {
    taken: u128,
    /// One for each bit of `taken`, the lowest first.
    nodes: Vec<Node>,
}

impl Page {
    /// Where the slot's node is, or else where it would go.
    #[inline]
    fn find(&self, slot: usize) -> Result<usize, usize> {
        let at = (self.taken & ((1 << slot) - 1)).count_ones() as usize;
        if self.taken >> slot & 1 == 1 { Ok(at) } else { Err(at) }
    }
}

#[derive(Default)]
pub struct AddressIndex {
    /// The position of each run's first slot.
    runs: FxHashMap<usize, usize>,
    pages: Vec<Page>,
}

impl AddressIndex {
    pub fn get(&self, key: usize) -> Option<Node> {
        let (page, at) = self.search(key)?;
        Some(page.nodes[at])
    }

    pub fn contains(&self, key: usize) -> bool {
        self.search(key).is_some()
    }

    #[inline]
    fn search(&self, key: usize) -> Option<(&Page, usize)> {
        let position = self.runs.get(&(key / RUN))? + key % RUN / GRANULE;
        let page = self.page(position);
        Some((page, page.find(position % SLOTS).ok()?))
    }

    /// Where `key` is filed. The position stays valid as the index grows.
    #[inline]
    pub fn position(&mut self, key: usize) -> usize {
        let first = match self.runs.get(&(key / RUN)) {
            Some(&first) => first,
            None => self.add_run(key / RUN),
        };
        first + key % RUN / GRANULE
    }

    /// What a lookup at `position` reads first.
    pub fn page(&self, position: usize) -> &Page {
        &self.pages[position / SLOTS]
    }

    /// What it reads next.
    pub fn nodes_near(&self, position: usize) -> *const Node {
        self.page(position).nodes.as_ptr()
    }

    /// The node at `position`, which becomes `next` if there was none.
    #[inline]
    pub fn get_or_insert(&mut self, position: usize, next: Node) -> Node {
        let (page, slot) = (&mut self.pages[position / SLOTS], position % SLOTS);
        match page.find(slot) {
            Ok(at) => page.nodes[at],
            Err(at) => {
                if page.taken == 0 {
                    page.nodes = Vec::with_capacity(FIRST_CAPACITY);
                }
                page.taken |= 1 << slot;
                page.nodes.insert(at, next);
                next
            }
        }
    }

    #[cold]
    fn add_run(&mut self, run: usize) -> usize {
        let first = self.pages.len() * SLOTS;
        self.pages.resize_with(self.pages.len() + RUN_PAGES, Page::default);
        self.runs.insert(run, first);
        first
    }

    /// Beside the nodes themselves.
    pub fn bytes(&self) -> usize {
        size_of_val(self.pages.as_slice())
    }
}
