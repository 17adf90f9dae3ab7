use super::log::{Identity, Log, first_line};
use crate::base::{MIB, Place};
use crate::report::{Cell, CellMemory};

/// Runs cells, each as its source and the MiB that it adds. Returns those that are growing.
fn growing(place: Place, runs: &[(&str, i64)]) -> Vec<(String, u32)> {
    let (mut log, mut level) = (Log::default(), 1000);
    for &(source, change) in runs {
        level += change;
        let memory = CellMemory {
            device: place,
            bytes: level as u64 * MIB,
            change_bytes: change * MIB as i64,
            peak_bytes: None,
            peak_is_exact: false,
        };
        let (source, identity) = (source.to_owned(), Identity::new(source, None));
        let cell =
            Cell { number: None, source, failed: false, devices: vec![memory], growth: None };
        log.push(log.judge(identity, cell));
    }
    log.growing().into_iter().map(|(growth, _)| (growth.source, growth.runs)).collect()
}

#[test]
fn a_cell_is_growing_from_its_third_rise_in_a_row() {
    let runs = [("a", 8), ("b", 8), ("a", 8), ("a", 8), ("a", 0)];
    assert_eq!(growing(Place::Gpu(0), &runs[..3]), []);
    assert_eq!(growing(Place::Gpu(0), &runs[..4]), [("a".into(), 3)]);
    assert_eq!(growing(Place::Gpu(0), &runs), []);
}

#[test]
fn what_another_cell_frees_is_no_leak() {
    assert_eq!(growing(Place::Gpu(0), &[("make", 8), ("delete", -8)].repeat(5)), []);
}

#[test]
fn a_small_rise_after_a_large_one_is_drift_only_on_the_host() {
    let runs = [("a", 100), ("a", 100), ("a", 2)];
    assert_eq!(growing(Place::Host, &runs), []);
    assert_eq!(growing(Place::Gpu(0), &runs).len(), 1);
}

#[test]
fn a_cell_is_named_by_its_first_line_of_code() {
    assert_eq!(first_line("\n# setup\n  x = 1\n"), "x = 1");
    assert_eq!(first_line("x = 1\ny = 2"), "x = 1…");
    assert_eq!(first_line(&"é".repeat(99)).chars().count(), 61);
}
