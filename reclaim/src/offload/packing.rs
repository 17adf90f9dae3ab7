//! Packs many buffers into few files or segments.

use crate::base::MIB;

/// A bin is freed only when all in it are, so it is closed once it holds this much.
const FULL_BYTES: usize = 64 * MIB as usize;
/// Even a huge move then stays below the usual limit of 1,024 open files.
const MOST_BINS: usize = 256;

pub struct PackedLayout {
    pub bin_sizes: Vec<usize>,
    /// For each buffer: its bin, and its offset there.
    pub offsets: Vec<(usize, usize)>,
}

impl PackedLayout {
    pub fn new(sizes: &[usize], alignment: usize) -> Self {
        let full_bytes = FULL_BYTES.max(sizes.iter().sum::<usize>() / MOST_BINS);
        let (mut bin_sizes, mut offsets) = (Vec::<usize>::new(), Vec::new());
        for bytes in sizes {
            if bin_sizes.last().is_none_or(|&size| size >= full_bytes) {
                bin_sizes.push(0);
            }
            let bin = bin_sizes.len() - 1;
            let offset = bin_sizes[bin].next_multiple_of(alignment);
            offsets.push((bin, offset));
            bin_sizes[bin] = offset + bytes;
        }
        Self { bin_sizes, offsets }
    }
}
