//! How much of a range of host addresses takes RAM, and how much only a file holds.

use std::cell::LazyCell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryPageFlags as Page, Process};
use rustix::param::page_size;
use rustix::process::{WaitId, WaitIdOptions, waitid};

/// A smaller block of ordinary memory shares its pages, and is taken to be resident.
const MEASURED_FROM_BYTES: usize = 256 << 10;
const ENTRIES_PER_READ: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backing {
    Anonymous,
    /// A page is copied into RAM when it is first written.
    PrivateFile,
    SharedFile,
    /// Shared memory, or a device's.
    Other,
}

/// Pages that were never touched are in neither.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Resident {
    pub resident_bytes: u64,
    /// On disk or, for a GPU's buffer, in host memory.
    pub paged_out_bytes: u64,
}

impl Resident {
    pub fn in_ram(bytes: u64) -> Self {
        Self { resident_bytes: bytes, paged_out_bytes: 0 }
    }
}

/// The process's mappings at one moment. They are read only if they are asked about.
pub struct Residence {
    mappings: LazyCell<Vec<(Range<usize>, Backing)>>,
    page_table: LazyCell<Option<PageTable>>,
}

impl Residence {
    pub fn now() -> Self {
        Self { mappings: LazyCell::new(mappings), page_table: LazyCell::new(PageTable::open) }
    }

    pub fn mapping_count(&self) -> usize {
        self.mappings.len()
    }

    /// Each mapping's part of `range`.
    pub fn parts(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, Backing)> {
        let first = self.mappings.partition_point(|(mapping, _)| mapping.end <= range.start);
        self.mappings[first..]
            .iter()
            .take_while(move |(it, _)| it.start < range.end)
            .map(move |(it, backing)| (it.start.max(range.start)..it.end.min(range.end), *backing))
    }

    /// `may_be_a_file` is false for memory that is known to come from `malloc`.
    pub fn of(&self, range: Range<usize>, may_be_a_file: bool) -> Resident {
        let (bytes, is_small) = (range.len() as u64, range.len() < MEASURED_FROM_BYTES);
        if is_small && !may_be_a_file {
            return Resident::in_ram(bytes);
        }
        let (mut untouched_bytes, mut paged_out_bytes) = (0, 0);
        for (part, backing) in self.parts(range) {
            let unwritten = || self.page_table.as_ref()?.unwritten_bytes(part.clone(), backing);
            match backing {
                Backing::Anonymous if !is_small => untouched_bytes += unwritten().unwrap_or(0),
                Backing::PrivateFile => paged_out_bytes += unwritten().unwrap_or(part.len()),
                Backing::SharedFile => paged_out_bytes += part.len(),
                Backing::Anonymous | Backing::Other => {}
            }
        }
        let resident_bytes = bytes - (untouched_bytes + paged_out_bytes) as u64;
        // The pages at its ends are also its neighbours', and say nothing about it.
        if paged_out_bytes > 0 && resident_bytes < 2 * page_size() as u64 {
            return Resident { resident_bytes: 0, paged_out_bytes: bytes };
        }
        Resident { resident_bytes, paged_out_bytes: paged_out_bytes as u64 }
    }
}

/// In ascending order.
fn mappings() -> Vec<(Range<usize>, Backing)> {
    let describe = |map: MemoryMap| {
        let is_shared = map.perms.contains(MMPermissions::SHARED);
        let is_on_disk = matches!(&map.pathname, MMapPath::Path(path)
            if !path.starts_with("/dev") && !path.to_string_lossy().starts_with("/memfd:"));
        let backing = match (is_on_disk, is_shared) {
            (true, true) => Backing::SharedFile,
            (true, false) => Backing::PrivateFile,
            (false, false) if map.inode == 0 => Backing::Anonymous,
            (false, _) => Backing::Other,
        };
        (map.address.0 as usize..map.address.1 as usize, backing)
    };
    let maps = Process::myself().and_then(|process| process.maps());
    maps.into_iter().flatten().map(describe).collect()
}

/// `/proc/self/pagemap`, read in bulk: a GiB has 262,144 entries.
struct PageTable {
    file: File,
    /// A page that is not ours alone is the kernel's zero page, unless a forked child shares it.
    has_children: bool,
}

impl PageTable {
    fn open() -> Option<Self> {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let this = Self {
            file: File::open("/proc/self/pagemap").ok()?,
            has_children: waitid(WaitId::All, peek).is_ok(),
        };
        // Some sandboxes answer with zeros.
        let on_stack = (&raw const this).addr();
        (this.unwritten_bytes(on_stack..on_stack + 1, Backing::Anonymous)? == 0).then_some(this)
    }

    fn unwritten_bytes(&self, range: Range<usize>, backing: Backing) -> Option<usize> {
        let may_be_zero_page = backing == Backing::Anonymous && !self.has_children;
        let is_written = |page: Page| {
            page.contains(Page::SWAP)
                || page & (Page::PRESENT | Page::FILE) == Page::PRESENT
                    && (page.contains(Page::MMAP_EXCLUSIVE) || !may_be_zero_page)
        };
        let page_bytes = page_size();
        let pages = range.start / page_bytes..range.end.div_ceil(page_bytes);
        let (mut entries, mut unwritten) = (vec![[0; 8]; pages.len().min(ENTRIES_PER_READ)], 0);
        for first in pages.clone().step_by(ENTRIES_PER_READ) {
            entries.truncate(pages.end - first);
            self.file.read_exact_at(entries.as_flattened_mut(), first as u64 * 8).ok()?;
            for (&entry, start) in entries.iter().zip((first * page_bytes..).step_by(page_bytes)) {
                if !is_written(Page::from_bits_retain(u64::from_ne_bytes(entry))) {
                    unwritten += range.end.min(start + page_bytes) - range.start.max(start);
                }
            }
        }
        Some(unwritten)
    }
}
