//! What an action dropped, what came back, and what is still held.

use itertools::Itertools;

use super::HolderRow;
use super::page::{Page, Row, Tone, size};
use crate::base::{MIB, Place};

const LISTED_HOLDERS: usize = 5;
/// Beside a GPU's figure, a smaller change in host RAM is noise.
const NOTABLE_HOST_BYTES: u64 = 64 * MIB;

data! {
    /// Some bytes in one place, and what they are.
    pub struct Item {
        pub name: String,
        pub device: Place,
        pub bytes: u64,
        pub detail: Option<String>,
    }

    /// What came back in one place. The totals are NVML's on a GPU, the process's size on the host.
    pub struct Change {
        pub device: Place,
        pub freed_bytes: u64,
        pub confirmed: bool,
        pub before_bytes: Option<u64>,
        pub after_bytes: Option<u64>,
        pub total_bytes: Option<u64>,
    }

    /// The result of an action.
    #[derive(Default)]
    pub struct Report {
        pub freed_bytes: u64,
        pub confirmed: bool,
        pub dry_run: bool,
        pub seconds: f64,
        pub devices: Vec<Change>,
        pub dropped: Vec<Item>,
        pub moved: Vec<Item>,
        pub skipped: Vec<Item>,
        pub affected: Vec<String>,
        pub held: Vec<HolderRow>,
        pub overhead: Vec<Item>,
        pub fault: Option<String>,
        pub notes: Vec<String>,
        pub next: Option<String>,
    }
}
parts!(Item, Change);
result!(Report);

impl Item {
    pub fn new(name: impl Into<String>, device: Place, bytes: u64) -> Self {
        Self { name: name.into(), device, bytes, detail: None }
    }

    /// The place is left out where it goes without saying.
    pub(super) fn row(&self, usual_place: Option<Place>) -> Row {
        let place =
            (self.bytes > 0 && Some(self.device) != usual_place).then(|| self.device.to_string());
        Row { bytes: Some(self.bytes).filter(|&bytes| bytes > 0), ..Row::text(&self.name) }
            .detail(self.detail.as_ref())
            .detail(place)
    }
}

impl Report {
    /// Counts memory under the reason that it was left alone.
    pub fn skip(&mut self, reason: String, amounts: Vec<(Place, u64)>) {
        for (place, bytes) in amounts {
            match self.skipped.iter_mut().find(|item| item.name == reason && item.device == place) {
                Some(item) => item.bytes += bytes,
                None => self.skipped.push(Item::new(&reason, place, bytes)),
            }
        }
    }

    pub fn dropped_at(&self, place: Place) -> u64 {
        self.dropped.iter().filter(|item| item.device == place).map(|item| item.bytes).sum()
    }

    /// The places that `freed_bytes` sums: the GPUs in use or, with none, the host.
    pub fn headline(&self) -> impl Iterator<Item = &Change> {
        let has_gpu = self.devices.iter().any(|change| change.device.is_gpu());
        self.devices.iter().filter(move |change| change.device.is_gpu() == has_gpu)
    }

    fn page(&self) -> Page {
        let mut page = Page::default();
        if let Some(fault) = &self.fault {
            page.heading(fault);
            return page;
        }
        let usual_place = self.headline().exactly_one().ok().map(|change| change.device);
        let is_shown = |change: &&Change| {
            self.headline().any(|shown| shown.device == change.device)
                || change.freed_bytes >= NOTABLE_HOST_BYTES
        };
        for item in &self.moved {
            let preposition = if item.device == Place::Host { "in" } else { "on" };
            page.heading(format!(
                "{} {} {preposition} {}",
                item.name,
                size(item.bytes),
                item.device
            ));
        }
        let is_news = |change: &&Change| self.moved.is_empty() || change.freed_bytes >= MIB;
        for (at, change) in self.devices.iter().filter(is_shown).filter(is_news).enumerate() {
            page.heading(self.summary(change, at == 0));
        }
        page.rows(self.dropped.iter().map(|item| item.row(usual_place).tone(Tone::Reclaimable)));
        if !self.skipped.is_empty() {
            page.heading("Left alone");
            page.rows(self.skipped.iter().map(|item| item.row(usual_place)));
        }
        if !self.affected.is_empty() {
            page.heading(match (self.moved.is_empty(), self.dry_run) {
                (false, _) => "These hold some of what moved",
                (true, true) => "Would be left with released tensors",
                (true, false) => "Left with released tensors",
            });
            page.rows(self.affected.iter().map(Row::text));
        }
        let held = self.held.iter().filter(|holder| holder.bytes >= MIB);
        let held = held.map(|holder| holder.row(usual_place)).collect_vec();
        if !held.is_empty() || !self.overhead.is_empty() {
            page.heading("Still held");
            page.rows_up_to(LISTED_HOLDERS, held);
            page.rows(self.overhead.iter().map(|item| item.row(usual_place).tone(Tone::Native)));
        }
        page.notes(&self.notes);
        page.command(self.next.as_deref());
        page
    }

    fn summary(&self, change: &Change, with_time: bool) -> String {
        let (amount, place) = (size(change.freed_bytes), change.device);
        let (preposition, witness) =
            if place.is_gpu() { ("on", "NVML") } else { ("of", "process size") };
        if self.dry_run {
            return format!("Would free {amount} {preposition} {place}");
        }
        let time = if with_time { format!(" in {:.2} s", self.seconds) } else { String::new() };
        let evidence = match (change.before_bytes, change.after_bytes, change.total_bytes) {
            (Some(before), Some(after), Some(total)) => {
                format!("{witness}: {} -> {} of {}", size(before), size(after), size(total))
            }
            _ => format!("by the framework's count; {witness} could not confirm it"),
        };
        format!("Freed {amount} {preposition} {place}{time} ({evidence})")
    }
}
