//! What `allow_growth()` set, and for whom it came too late.

use std::collections::BTreeMap;

use super::page::{Page, Row};

data! {
    /// The result of `allow_growth()`.
    #[derive(Default)]
    pub struct GrowthReport {
        /// The environment variables that the frameworks will read, whoever set them.
        pub settings: BTreeMap<&'static str, String>,
        pub too_late: Vec<&'static str>,
        pub notes: Vec<String>,
    }
}
result!(GrowthReport);

impl GrowthReport {
    fn page(&self) -> Page {
        let mut page = Page::default();
        if self.too_late.is_empty() {
            page.heading("GPU memory settings");
            let row = |(name, value)| Row { label: format!("{name}={value}"), ..Row::default() };
            page.rows(self.settings.iter().map(row));
        } else {
            page.heading(format!("Too late for {}", self.too_late.join(" and ")));
        }
        page.notes(&self.notes);
        page
    }
}
