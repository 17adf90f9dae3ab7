//! Packs many buffers into few files or segments.

use crate::place::MIB;

/// A shelf is freed only when all on it are, so it is closed once it holds this much.
const FULL_BYTES: usize = 64 * MIB as usize;
/// Even a huge move then stays below the usual limit of 1,024 open files.
const MOST_SHELVES: usize = 256;

pub struct Shelves {
    pub sizes: Vec<usize>,
    /// For each buffer: its shelf, and its offset there.
    pub spots: Vec<(usize, usize)>,
}

impl Shelves {
    pub fn pack(buffers: impl Iterator<Item = usize> + Clone, alignment: usize) -> Self {
        let full_bytes = FULL_BYTES.max(buffers.clone().sum::<usize>() / MOST_SHELVES);
        let (mut sizes, mut spots) = (Vec::<usize>::new(), Vec::new());
        for bytes in buffers {
            if sizes.last().is_none_or(|&size| size >= full_bytes) {
                sizes.push(0);
            }
            let shelf = sizes.len() - 1;
            let offset = sizes[shelf].next_multiple_of(alignment);
            spots.push((shelf, offset));
            sizes[shelf] = offset + bytes;
        }
        Self { sizes, spots }
    }
}
