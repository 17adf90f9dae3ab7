//! Where each GPU's memory is.

use super::Item;
use super::page::{Block, Page, Row, Tone, size};

const COMMAND_CHARS: usize = 80;

data! {
    /// One framework's own count.
    pub struct FrameworkUse {
        pub name: &'static str,
        pub tensor_bytes: u64,
        pub cache_bytes: u64,
    }

    /// Another process on a GPU. A child is one that this kernel started.
    pub struct OtherProcess {
        pub pid: u32,
        pub command: Option<String>,
        pub bytes: Option<u64>,
        pub is_child: bool,
    }

    /// Tensors, cache, native, processes and unattributed add up to `used_bytes`.
    #[derive(Default)]
    pub struct GpuStatus {
        pub index: u32,
        pub name: String,
        pub in_use: bool,
        pub total_bytes: Option<u64>,
        pub used_bytes: Option<u64>,
        pub free_bytes: Option<u64>,
        pub tensor_bytes: u64,
        pub cache_bytes: u64,
        pub native_bytes: Option<u64>,
        pub processes: Vec<OtherProcess>,
        pub unattributed_bytes: u64,
        pub frameworks: Vec<FrameworkUse>,
    }

    pub struct HostStatus {
        pub process_bytes: u64,
        pub available_bytes: u64,
        pub total_bytes: u64,
        pub frameworks: Vec<FrameworkUse>,
        pub away: Vec<Item>,
    }

    /// The result of `status()`.
    pub struct Status {
        pub gpus: Vec<GpuStatus>,
        pub host: HostStatus,
        pub notes: Vec<String>,
    }
}
parts!(FrameworkUse, OtherProcess, GpuStatus, HostStatus);
result!(Status);

impl Status {
    fn page(&self) -> Page {
        let mut page = Page::default();
        if self.gpus.is_empty() {
            page.heading("No NVIDIA GPU is visible");
        }
        for gpu in &self.gpus {
            page.heading(match gpu.used_bytes.map(size).zip(gpu.total_bytes.map(size)) {
                Some((used, total)) => {
                    format!("GPU {} ({}): {used} of {total} in use", gpu.index, gpu.name)
                }
                None => format!("GPU {}, by the frameworks' count alone", gpu.index),
            });
            page.blocks.push(Block::Parts(gpu.parts()));
        }
        let host = &self.host;
        page.heading(format!(
            "Host RAM: this process has {}; {} of {} is available",
            size(host.process_bytes),
            size(host.available_bytes),
            size(host.total_bytes)
        ));
        let row = |used: &FrameworkUse| Row::new(used.tensor_bytes + used.cache_bytes, used.name);
        page.rows(host.frameworks.iter().map(row));
        page.rows(host.away.iter().map(|item| item.row(None)));
        page.notes(&self.notes);
        page
    }
}

impl GpuStatus {
    fn parts(&self) -> Vec<Row> {
        let split = |bytes: fn(&FrameworkUse) -> u64| {
            let each =
                self.frameworks.iter().filter(|used| self.frameworks.len() > 1 && bytes(used) > 0);
            each.map(|used| format!("{} {}", used.name, size(bytes(used)))).collect()
        };
        let rest = match self.native_bytes {
            Some(_) => "the driver, and what NVML does not attribute",
            None => "CUDA context, native code, other processes and the driver",
        };
        let own = [
            Row {
                details: split(|used| used.tensor_bytes),
                ..Row::new(self.tensor_bytes, "tensors")
            },
            Row { details: split(|used| used.cache_bytes), ..Row::new(self.cache_bytes, "cache") }
                .tone(Tone::Reclaimable),
            Row::new(self.native_bytes.unwrap_or(0), "CUDA context and native code")
                .tone(Tone::Native),
        ];
        let others = self.processes.iter().map(|process| {
            let command = process.command.as_deref().unwrap_or_default();
            let label = format!("PID {} {command:.COMMAND_CHARS$}", process.pid);
            let row = Row { bytes: process.bytes, ..Row::text(label.trim_end()) };
            row.detail(process.is_child.then_some("started by this kernel"))
                .tone(Tone::OtherProcess)
        });
        let last = [
            Row::new(self.unattributed_bytes, rest).tone(Tone::Unknown),
            Row::new(self.free_bytes.unwrap_or(0), "free").tone(Tone::Free),
        ];
        own.into_iter().chain(others).chain(last).filter(|row| row.bytes != Some(0)).collect()
    }
}
