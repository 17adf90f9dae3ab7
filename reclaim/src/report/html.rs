//! A page as HTML.
//!
//! Notebooks strip scripts, style sheets and SVG from outputs that they do not trust, so every bar
//! is a `div` and every style is inline. Text takes the theme's colour, greys are translucent, and
//! the other colours are mid-tones, so one form serves light and dark.

use maud::{Markup, html};

use super::page::{Block, Column, Page, Row, Tone, scale, size};
use super::text::visible;

/// Without these, MathJax would typeset whatever lies between two `$` in a dictionary key.
const NOT_MATHS: &str = "tex2jax_ignore mathjax_ignore";
const PAGE: &str = "max-width:860px;line-height:1.5";
const HEADING: &str = "font-weight:600;margin:6px 0 2px 0";
const TABLE: &str = "border:none;border-collapse:collapse;table-layout:auto;margin:0;font-size:1em";
const ROW: &str = "background:transparent;border:none";
const CELL: &str = "border:none;padding:1px 10px 1px 0;vertical-align:top;max-width:none";
const CODE: &str = "background:transparent;padding:0;font-size:0.95em;white-space:pre-wrap";
const MUTED: &str = "opacity:0.7";
const SHADE: &str = "rgba(128,128,128,0.2)";
const MOST_TICKS: usize = 20;

pub fn render(page: &Page) -> String {
    let all_rows = page.blocks.iter().flat_map(|block| match block {
        Block::Rows(rows) => rows.as_slice(),
        _ => &[],
    });
    let largest = all_rows.filter_map(|row| row.bytes).fold(1, u64::max);
    let block = |block: &Block| match block {
        Block::Heading(text) => html! { div style=(HEADING) { (visible(text)) } },
        Block::Rows(rows) => table(rows, &|row| gauge(row, largest)),
        Block::Parts(rows) => html! { (stack(rows)) (table(rows, &swatch)) },
        Block::Chart(columns) => chart(columns),
        Block::Note(text) => {
            html! { div style={ (MUTED) ";margin-top:4px" } { "Note: " (visible(text)) } }
        }
        Block::Command(text) => html! {
            div style="margin-top:6px" {
                "Next: "
                code style={ "background:" (SHADE) ";padding:2px 6px;border-radius:3px" } {
                    (visible(text))
                }
            }
        },
    };
    html! { div class={ "vramreclaim " (NOT_MATHS) } style=(PAGE) { @for each in &page.blocks { (block(each)) } } }
        .into_string()
}

fn colour(tone: Tone) -> &'static str {
    match tone {
        Tone::InUse => "#4a8fdb",
        Tone::Reclaimable => "#e8a33d",
        Tone::Native => "#9b7fd4",
        Tone::OtherProcess => "#3fae9b",
        Tone::Unknown => "#8c8c8c",
        Tone::Free => SHADE,
        Tone::Growing => "#e5604d",
    }
}

fn percent(bytes: u64, whole: u64) -> String {
    format!("{:.2}%", bytes as f64 * 100.0 / whole as f64)
}

/// `mark` draws what stands between a row's size and its label.
fn table(rows: &[Row], mark: &dyn Fn(&Row) -> Markup) -> Markup {
    let has_sizes = rows.iter().any(|row| row.bytes.is_some());
    html! {
        table style=(TABLE) { tbody { @for row in rows {
            tr style=(ROW) {
                @if has_sizes {
                    td style={ (CELL) ";text-align:right;white-space:nowrap;width:5.6em;min-width:5.6em" } {
                        (row.bytes.map(size).unwrap_or_default())
                    }
                    td style=(CELL) { (mark(row)) }
                }
                td style={ (CELL) ";text-align:left;white-space:normal;overflow-wrap:break-word" } {
                    @if row.folded.is_empty() {
                        (label(row))
                    } @else {
                        details {
                            summary style="cursor:pointer;display:list-item" { (label(row)) }
                            (table(&row.folded, &|_| html! {}))
                        }
                    }
                }
            }
        } } }
    }
}

fn label(row: &Row) -> Markup {
    html! {
        @if row.is_code { code style=(CODE) { (visible(&row.label)) } } @else { (visible(&row.label)) }
        @if !row.details.is_empty() {
            " " span style={ (MUTED) ";margin-left:8px" } { (visible(&row.details.join(" · "))) }
        }
    }
}

fn gauge(row: &Row, largest: u64) -> Markup {
    html! {
        div style="width:96px;margin-top:0.3em" { @if let Some(bytes) = row.bytes {
            div style={
                "height:0.7em;min-width:2px;border-radius:2px;width:" (percent(bytes, largest))
                ";background:" (colour(row.tone))
            } {}
        } }
    }
}

fn swatch(row: &Row) -> Markup {
    html! {
        div style={
            "width:0.8em;height:0.8em;margin-top:0.25em;border-radius:2px;background:"
            (colour(row.tone))
        } {}
    }
}

fn stack(rows: &[Row]) -> Markup {
    let whole = rows.iter().filter_map(|row| row.bytes).sum::<u64>().max(1);
    html! {
        div style="display:flex;gap:1px;height:20px;margin:4px 0;border-radius:4px;overflow:hidden" {
            @for row in rows { @if let Some(bytes) = row.bytes {
                div title={ (size(bytes)) " " (visible(&row.label)) } style={
                    "min-width:1px;width:" (percent(bytes, whole)) ";background:" (colour(row.tone))
                } {}
            } }
        }
    }
}

fn chart(columns: &[Column]) -> Markup {
    let (scale, stride) = (scale(columns), columns.len().div_ceil(MOST_TICKS));
    let slot = "flex-grow:1;width:0;max-width:44px";
    let bar = |bytes, tone| format!("height:{};background:{}", percent(bytes, scale), colour(tone));
    html! {
        div style="display:flex;gap:8px;margin:6px 0;font-size:0.85em" {
            div style={
                (MUTED) ";display:flex;flex-direction:column;justify-content:space-between;"
                "height:140px;text-align:right;white-space:nowrap"
            } { div { (size(scale)) } div { "0" } }
            div style="flex-grow:1" {
                div style={
                    "display:flex;gap:2px;height:140px;border-top:1px dashed " (SHADE)
                    ";border-bottom:1px solid " (colour(Tone::Unknown))
                } { @for column in columns {
                    div title={ "[" (column.tick) "] " (visible(&column.caption)) } style={
                        (slot) ";display:flex;flex-direction:column;justify-content:flex-end"
                    } {
                        div style={
                            "opacity:0.3;"
                            (bar(column.peak_bytes.saturating_sub(column.bytes), column.tone))
                        } {}
                        div style=(bar(column.bytes, column.tone)) {}
                    }
                } }
                div style={ (MUTED) ";display:flex;gap:2px;white-space:nowrap" } {
                    @for (at, column) in columns.iter().enumerate() {
                        div style={ (slot) ";display:flex;justify-content:center" } {
                            @if (columns.len() - 1 - at).is_multiple_of(stride) { (column.tick) }
                        }
                    }
                }
            }
        }
    }
}
