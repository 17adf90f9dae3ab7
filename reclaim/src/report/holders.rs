//! Who holds what.

use itertools::Itertools;

use super::Item;
use super::page::{Page, Row, Tone, size};
use crate::base::{MIB, Place, Role};

const NAMED_SHARERS: usize = 3;

data! {
    /// Bytes that a holder has in common with another.
    pub struct Share {
        pub name: String,
        pub bytes: u64,
    }

    /// One of the places inside a holder where its bytes are.
    pub struct Branch {
        pub path: String,
        pub bytes: u64,
    }

    /// One variable, thread, library or hidden reference, in one place.
    #[pyo3(name = "Holder")]
    pub struct HolderRow {
        pub name: String,
        pub kind: &'static str,
        pub device: Place,
        pub bytes: u64,
        pub alone_bytes: u64,
        pub shared_bytes: u64,
        pub shared_with: Vec<Share>,
        pub path: String,
        pub branches: Vec<Branch>,
        pub state: Option<&'static str>,
        pub advice: Option<String>,
    }

    /// What the walk found in one place, against the frameworks' own count.
    pub struct Total {
        pub device: Place,
        pub held_bytes: u64,
        pub overhead: Vec<Item>,
        pub explained_bytes: u64,
        pub allocated_bytes: Option<u64>,
        pub unexplained_bytes: u64,
    }

    /// The result of `holders()`.
    pub struct Holders {
        pub target: Option<String>,
        pub holders: Vec<HolderRow>,
        pub totals: Vec<Total>,
        pub notes: Vec<String>,
        pub next: Option<String>,
    }
}
parts!(Share, Branch, HolderRow, Total);
result!(Holders);

impl HolderRow {
    /// Whether `free_all()` may drop it.
    pub fn is_reclaimable(&self) -> bool {
        [Role::Hidden, Role::Garbage].map(Role::name).contains(&self.kind)
    }

    pub(super) fn row(&self, usual_place: Option<Place>) -> Row {
        let sharing = (self.shared_bytes > 0 && !self.shared_with.is_empty()).then(|| {
            let more = (self.shared_with.len() > NAMED_SHARERS).then_some("…");
            let names = self.shared_with.iter().map(|share| share.name.as_str());
            let names = names.take(NAMED_SHARERS).chain(more).join(", ");
            match self.alone_bytes {
                0 => format!("all shared with {names}"),
                alone => format!("{} alone, the rest shared with {names}", size(alone)),
            }
        });
        let place = (Some(self.device) != usual_place).then(|| self.device.to_string());
        let branches =
            self.branches.iter().map(|branch| Row::new(branch.bytes, &branch.path).code());
        let shares = (self.shared_with.iter())
            .map(|share| Row::new(share.bytes, format!("shared with {}", share.name)));
        let listed_bytes: u64 = self.branches.iter().map(|branch| branch.bytes).sum();
        let rest = (listed_bytes > 0 && self.bytes >= listed_bytes + MIB)
            .then(|| Row::new(self.bytes - listed_bytes, "the rest"));
        let folded = branches.chain(rest).chain(shares).collect();
        let tone = if self.is_reclaimable() { Tone::Reclaimable } else { Tone::InUse };
        let row = Row { folded, tone, ..Row::new(self.bytes, &self.path) }.code();
        row.detail(place).detail(self.state).detail(sharing).detail(self.advice.as_ref())
    }
}

impl Holders {
    fn page(&self) -> Page {
        let mut page = Page::default();
        if self.totals.is_empty() {
            page.heading(match &self.target {
                Some(target) => format!("{target} holds no tensors or arrays"),
                None => "Nothing holds any tensors or arrays".into(),
            });
        }
        // Beside a model, a few step counters in another place are noise.
        let is_large = |total: &&Total| total.explained_bytes + total.unexplained_bytes >= MIB;
        let all_are_small = !self.totals.iter().any(|total| is_large(&total));
        for total in self.totals.iter().filter(|total| all_are_small || is_large(total)) {
            let (place, title, held) = (total.device, total.device.title(), size(total.held_bytes));
            page.heading(match (&self.target, total.allocated_bytes) {
                (Some(target), _) => format!("{title}: who holds the {held} of {target}"),
                (None, Some(allocated)) => format!(
                    "{title}: {held} in tensors and arrays, of {} allocated",
                    size(allocated)
                ),
                (None, None) => format!("{title}: {held} in tensors and arrays"),
            });
            let here = self.holders.iter().filter(|holder| holder.device == place);
            page.rows(here.map(|holder| holder.row(Some(place))));
            let label = "unexplained: allocated, but no path leads to it";
            let unexplained = Item::new(label, place, total.unexplained_bytes);
            let rest = total.overhead.iter().chain([&unexplained]).filter(|it| it.bytes >= MIB);
            page.rows(rest.map(|item| item.row(Some(place)).tone(Tone::Unknown)));
        }
        page.notes(&self.notes);
        page.command(self.next.as_deref());
        page
    }
}
