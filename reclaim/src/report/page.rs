//! What a result says, before it is set as text or as HTML.

use bytesize::ByteSize;

/// Lists longer than this end in a count, so that a report fits a screen.
const LONGEST_LIST: usize = 12;
/// A saved notebook keeps all of its HTML, open or not.
const MOST_FOLDED_ROWS: usize = 100;

pub enum Block {
    Heading(String),
    Rows(Vec<Row>),
    /// Rows that add up to one whole, such as a GPU.
    Parts(Vec<Row>),
    /// Amounts over time.
    Chart(Vec<Column>),
    Note(String),
    Command(String),
}

/// What kind of memory a bar stands for.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Tone {
    #[default]
    InUse,
    /// What `free_all()` can give back.
    Reclaimable,
    Native,
    OtherProcess,
    Unknown,
    Free,
    Growing,
}

#[derive(Default)]
pub struct Row {
    pub bytes: Option<u64>,
    pub label: String,
    /// Shorter remarks that follow the label.
    pub details: Vec<String>,
    pub is_code: bool,
    pub tone: Tone,
    /// What the row opens into, where it can be clicked.
    pub folded: Vec<Row>,
}

impl Row {
    pub fn new(bytes: u64, label: impl Into<String>) -> Self {
        Self { bytes: Some(bytes), ..Self::text(label) }
    }

    pub fn text(label: impl Into<String>) -> Self {
        Self { label: label.into(), ..Self::default() }
    }

    pub fn detail(mut self, detail: Option<impl Into<String>>) -> Self {
        self.details.extend(detail.map(Into::into));
        self
    }

    pub fn code(self) -> Self {
        Self { is_code: true, ..self }
    }

    pub fn tone(self, tone: Tone) -> Self {
        Self { tone, ..self }
    }
}

pub struct Column {
    pub tick: String,
    pub bytes: u64,
    pub peak_bytes: u64,
    pub caption: String,
    pub tone: Tone,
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
            let mut folded = rows.split_off(limit);
            let label = format!("and {} more", folded.len());
            folded.truncate(MOST_FOLDED_ROWS);
            rows.push(Row { label, folded, ..Row::default() });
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

pub fn signed_size(bytes: i64) -> String {
    format!("{}{}", if bytes < 0 { '-' } else { '+' }, size(bytes.unsigned_abs()))
}

/// The amount that fills a chart's height. Never zero.
pub fn scale(columns: &[Column]) -> u64 {
    columns.iter().map(|column| column.peak_bytes).fold(1, u64::max)
}
