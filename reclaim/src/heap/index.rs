//! From an object's address to its node number.
//!
//! A table for each page of the heap keeps neighbours together, so a lookup seldom misses the
//! cache, and it takes an eighth of the pages it covers however small the objects are.

use rustc_hash::FxHashMap;

use super::Node;

/// No two objects that the walk numbers have keys closer than this.
const GRANULE: usize = 32;
const PAGE: usize = 16 << 10;
const SLOTS: usize = PAGE / GRANULE;

#[derive(Default)]
pub struct AddressIndex {
    tables: FxHashMap<usize, usize>,
    /// The node number plus one; zero is an empty slot.
    slots: Vec<Node>,
}

impl AddressIndex {
    pub fn get(&self, key: usize) -> Option<Node> {
        self.slots[self.tables.get(&(key / PAGE))? + key % PAGE / GRANULE].checked_sub(1)
    }

    /// Where `key` is filed. The position stays valid as the index grows.
    #[inline]
    pub fn position(&mut self, key: usize) -> usize {
        let table = match self.tables.get(&(key / PAGE)) {
            Some(&table) => table,
            None => self.add_table(key / PAGE),
        };
        table + key % PAGE / GRANULE
    }

    pub fn slot(&self, position: usize) -> *const Node {
        &self.slots[position]
    }

    /// The node at `position`, which becomes `next` if there was none.
    #[inline]
    pub fn get_or_insert(&mut self, position: usize, next: Node) -> Node {
        let slot = &mut self.slots[position];
        if *slot == 0 {
            *slot = next + 1;
        }
        *slot - 1
    }

    #[cold]
    fn add_table(&mut self, page: usize) -> usize {
        let table = self.slots.len();
        self.slots.resize(table + SLOTS, 0);
        self.tables.insert(page, table);
        table
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.slots.as_slice())
    }
}
