//! What a result says, before it is set as text or as HTML.

use bytesize::ByteSize;

/// Lists longer than this end in a count, so that a report fits a screen.
const LONGEST_LIST: usize = 12;

pub enum Block {
    Heading(String),
    Rows(Vec<Row>),
    /// Rows that add up to one whole, such as a GPU.
    Parts(Vec<Row>),
    Note(String),
    Command(String),
}

#[derive(Default)]
pub struct Row {
    pub bytes: Option<u64>,
    pub label: String,
    /// Shorter remarks that follow the label.
    pub details: Vec<String>,
}

impl Row {
    pub fn new(bytes: u64, label: impl Into<String>) -> Self {
        Self { bytes: Some(bytes), label: label.into(), details: Vec::new() }
    }

    pub fn detail(mut self, detail: Option<impl Into<String>>) -> Self {
        self.details.extend(detail.map(Into::into));
        self
    }
}

#[derive(Default)]
pub struct Page {
    pub blocks: Vec<Block>,
}

impl Page {
    pub fn heading(&mut self, text: impl Into<String>) {
        self.blocks.push(Block::Heading(text.into()));
    }

    pub fn rows(&mut self, rows: impl IntoIterator<Item = Row>) {
        self.rows_up_to(LONGEST_LIST, rows);
    }

    pub fn rows_up_to(&mut self, limit: usize, rows: impl IntoIterator<Item = Row>) {
        let mut rows: Vec<Row> = rows.into_iter().collect();
        if rows.len() > limit + 1 {
            let more = rows.split_off(limit).len();
            rows.push(Row { label: format!("and {more} more, in to_dict()"), ..Row::default() });
        }
        if !rows.is_empty() {
            self.blocks.push(Block::Rows(rows));
        }
    }

    pub fn notes(&mut self, notes: &[String]) {
        self.blocks.extend(notes.iter().cloned().map(Block::Note));
    }

    pub fn command(&mut self, command: Option<&str>) {
        self.blocks.extend(command.map(|command| Block::Command(command.to_owned())));
    }
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}
