//! What a cache has counted.

/// A level that rises and falls, with the four figures that torch keeps for each of its own.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Gauge {
    pub current: usize,
    pub peak: usize,
    pub allocated: usize,
    pub freed: usize,
}

impl Gauge {
    pub(super) fn raise(&mut self, amount: usize) {
        self.current += amount;
        self.allocated = self.allocated.wrapping_add(amount);
        self.peak = self.peak.max(self.current);
    }

    pub(super) fn lower(&mut self, amount: usize) {
        self.current -= amount;
        self.freed = self.freed.wrapping_add(amount);
    }
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Stats {
    pub blocks: Gauge,
    pub allocated_bytes: Gauge,
    pub segments: Gauge,
    pub reserved_bytes: Gauge,
    /// Allocations that had to empty the cache first.
    pub retries: usize,
    /// Allocations that failed even so.
    pub exhaustions: usize,
}

impl Stats {
    fn gauges(&mut self) -> [&mut Gauge; 4] {
        [&mut self.blocks, &mut self.allocated_bytes, &mut self.segments, &mut self.reserved_bytes]
    }

    pub fn reset_peaks(&mut self) {
        for gauge in self.gauges() {
            gauge.peak = gauge.current;
        }
    }

    pub fn reset_totals(&mut self) {
        for gauge in self.gauges() {
            (gauge.allocated, gauge.freed) = (0, 0);
        }
        (self.retries, self.exhaustions) = (0, 0);
    }
}
