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
const PAGE: usize = GRANULE * SLOTS;

#[derive(Default)]
struct Page {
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
    by_address: FxHashMap<usize, usize>,
    pages: Vec<Page>,
}

impl AddressIndex {
    pub fn get(&self, key: usize) -> Option<Node> {
        let page = &self.pages[*self.by_address.get(&(key / PAGE))?];
        Some(page.nodes[page.find(key % PAGE / GRANULE).ok()?])
    }

    /// Where `key` is filed. The position stays valid as the index grows.
    #[inline]
    pub fn position(&mut self, key: usize) -> usize {
        let page = match self.by_address.get(&(key / PAGE)) {
            Some(&page) => page,
            None => self.add_page(key / PAGE),
        };
        page * SLOTS + key % PAGE / GRANULE
    }

    /// What a lookup at `position` will read.
    pub fn nodes_near(&self, position: usize) -> *const Node {
        self.pages[position / SLOTS].nodes.as_ptr()
    }

    /// The node at `position`, which becomes `next` if there was none.
    #[inline]
    pub fn get_or_insert(&mut self, position: usize, next: Node) -> Node {
        let (page, slot) = (&mut self.pages[position / SLOTS], position % SLOTS);
        match page.find(slot) {
            Ok(at) => page.nodes[at],
            Err(at) => {
                page.taken |= 1 << slot;
                page.nodes.insert(at, next);
                next
            }
        }
    }

    #[cold]
    fn add_page(&mut self, address: usize) -> usize {
        self.by_address.insert(address, self.pages.len());
        self.pages.push(Page::default());
        self.pages.len() - 1
    }

    /// Beside the nodes themselves.
    pub fn bytes(&self) -> usize {
        size_of_val(self.pages.as_slice())
            + self.by_address.capacity() * size_of::<(usize, usize)>()
    }
}
