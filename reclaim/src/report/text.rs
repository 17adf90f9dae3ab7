//! A page as plain text.

use itertools::Itertools;

use super::page::{Block, Column, Page, Row, scale, size};

const BAR_CHARS: u64 = 20;

pub fn render(page: &Page) -> String {
    let lines = page.blocks.iter().flat_map(|block| match block {
        Block::Heading(text) => vec![text.clone()],
        Block::Rows(rows) | Block::Parts(rows) => rows.iter().map(line).collect(),
        Block::Chart(columns) => chart(columns),
        Block::Note(text) => vec![format!("Note: {text}")],
        Block::Command(text) => vec![format!("Next: {text}")],
    });
    lines.map(|line| visible(&line)).join("\n")
}

fn line(row: &Row) -> String {
    let details = if row.details.is_empty() {
        String::new()
    } else {
        format!("   ({})", row.details.join("; "))
    };
    format!("{:>11}  {}{details}", row.bytes.map(size).unwrap_or_default(), row.label)
}

fn chart(columns: &[Column]) -> Vec<String> {
    let (scale, width) = (scale(columns), BAR_CHARS as usize);
    let chars = |bytes: u64| ((bytes * BAR_CHARS + scale / 2) / scale) as usize;
    let line = |column: &Column| {
        let (solid, peak) = (chars(column.bytes), chars(column.peak_bytes));
        let bar = format!("{:░<peak$}", "█".repeat(solid));
        format!("{:>5} {bar:width$} {}", column.tick, column.caption)
    };
    columns.iter().map(line).collect()
}

/// Spells out control characters, so that a name from the user's data cannot steer the terminal.
pub fn visible(text: &str) -> String {
    const QUOTING: [char; 3] = ['\'', '"', '\\'];
    let spelt = |piece: &str| {
        let plain = piece.trim_end_matches(QUOTING);
        format!("{}{}", plain.escape_debug(), &piece[plain.len()..])
    };
    text.split_inclusive(QUOTING).map(spelt).collect()
}
