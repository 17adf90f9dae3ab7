//! Tells memory that a file stands behind from memory that takes RAM.

use std::cell::LazyCell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::param::page_size;

use crate::place::Place;

const SAMPLED_PAGES: usize = 8;
// The bits of an entry in `/proc/self/pagemap`.
const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
const FROM_A_FILE: u64 = 1 << 61;

/// The process's mappings at one moment. They are read only if they are asked about.
pub struct Residence {
    files: LazyCell<Vec<Range<usize>>>,
    page_table: LazyCell<Option<File>>,
}

impl Residence {
    pub fn now() -> Self {
        Self {
            files: LazyCell::new(mapped_files),
            page_table: LazyCell::new(|| File::open("/proc/self/pagemap").ok()),
        }
    }

    /// Writing to a privately mapped page copies it into RAM, so a sample of the pages decides.
    pub fn of(&self, address: usize, bytes: u64) -> Place {
        let middle = address + bytes as usize / 2;
        let file = self.files.get(self.files.partition_point(|file| file.end <= middle));
        if !file.is_some_and(|file| file.contains(&middle)) {
            return Place::Host;
        }
        let samples = SAMPLED_PAGES.min((bytes as usize).div_ceil(page_size()));
        let sample = |index: usize| address + bytes as usize * (2 * index + 1) / (2 * samples);
        let written = (0..samples).filter(|&index| self.is_written(sample(index))).count();
        if written * 2 > samples { Place::Host } else { Place::Disk }
    }

    fn is_written(&self, address: usize) -> bool {
        let mut entry = [0; 8];
        let offset = (address / page_size() * entry.len()) as u64;
        let is_read = self
            .page_table
            .as_ref()
            .is_some_and(|table| table.read_exact_at(&mut entry, offset).is_ok());
        let entry = u64::from_ne_bytes(entry);
        is_read && entry & PRESENT_OR_SWAPPED != 0 && entry & FROM_A_FILE == 0
    }
}

/// In ascending order.
fn mapped_files() -> Vec<Range<usize>> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let range = |line: &str| {
        let path = &line[line.find('/')?..];
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let address = |hex| usize::from_str_radix(hex, 16).ok();
        let is_in_ram = path.starts_with("/dev/") || path.starts_with("/memfd:");
        (!is_in_ram).then_some(address(start)?..address(end)?)
    };
    maps.lines().filter_map(range).collect()
}
