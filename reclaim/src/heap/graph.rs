//! Edges in compressed rows: four bytes a node, and four or five an edge.

use std::ops::Range;

use fixedbitset::FixedBitSet;

pub type Node = u32;
/// Zero stands for none.
pub type Label = u8;

pub struct Adjacency {
    /// Row `n` is `targets[starts[n]..starts[n + 1]]`.
    starts: Vec<u32>,
    targets: Vec<Node>,
    /// Beside `targets`. It may end early.
    labels: Vec<Label>,
}

impl Adjacency {
    pub fn new() -> Self {
        Self { starts: vec![0], targets: Vec::new(), labels: Vec::new() }
    }

    pub fn rows(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn edges(&self) -> usize {
        self.targets.len()
    }

    /// Adds an edge to the row being built.
    pub fn push(&mut self, target: Node) {
        self.targets.push(target);
    }

    pub fn push_labelled(&mut self, target: Node, label: Label) {
        self.labels.resize(self.edges(), 0);
        self.labels.push(label);
        self.push(target);
    }

    pub fn end_row(&mut self) {
        self.starts.push(self.targets.len() as u32);
    }

    pub fn of(&self, node: Node) -> &[Node] {
        &self.targets[self.row(node)]
    }

    /// The edges out of `node` that have a label.
    pub fn labelled(&self, node: Node) -> impl Iterator<Item = (Node, Label)> + '_ {
        let labels = self.labels.get(self.row(node).start..).unwrap_or_default();
        self.of(node).iter().copied().zip(labels.iter().copied()).filter(|edge| edge.1 != 0)
    }

    /// Adds each `(source, target)` at the end of its row, by moving the later rows along.
    pub fn append(&mut self, mut edges: Vec<(Node, Node)>) {
        edges.sort_by_key(|edge| edge.0);
        let (mut end, mut last_row) = (self.edges(), self.rows());
        self.targets.resize(end + edges.len(), 0);
        self.labels.resize(end + edges.len(), 0);
        for (earlier, &(source, target)) in edges.iter().enumerate().rev() {
            let later_rows = source as usize + 1..=last_row;
            let at = if later_rows.is_empty() { end } else { self.row(source).end };
            self.targets.copy_within(at..end, at + earlier + 1);
            self.labels.copy_within(at..end, at + earlier + 1);
            (self.targets[at + earlier], self.labels[at + earlier]) = (target, 0);
            self.starts[later_rows].iter_mut().for_each(|start| *start += earlier as u32 + 1);
            (end, last_row) = (at, source as usize);
        }
    }

    /// The same edges turned round, without labels. Each row comes out sorted.
    pub fn reversed(&self) -> Self {
        // Counts sit two places late, so that filling the rows leaves each start where it belongs.
        let mut starts = vec![0u32; self.rows() + 2];
        for &target in &self.targets {
            starts[target as usize + 2] += 1;
        }
        for row in 2..starts.len() {
            starts[row] += starts[row - 1];
        }
        let mut targets = vec![0; self.edges()];
        for source in 0..self.rows() as Node {
            for &target in self.of(source) {
                let next = &mut starts[target as usize + 1];
                targets[*next as usize] = source;
                *next += 1;
            }
        }
        starts.pop();
        Self { starts, targets, labels: Vec::new() }
    }

    pub fn reachable(
        &self,
        from: impl Iterator<Item = Node>,
        enters: impl Fn(Node) -> bool,
    ) -> FixedBitSet {
        let (mut seen, mut pending) = (FixedBitSet::with_capacity(self.rows()), Vec::new());
        for start in from {
            pending.extend((!seen.put(start as usize)).then_some(start));
            while let Some(node) = pending.pop() {
                pending.extend(
                    self.of(node).iter().filter(|&&next| enters(next) && !seen.put(next as usize)),
                );
            }
        }
        seen
    }

    fn row(&self, node: Node) -> Range<usize> {
        self.starts[node as usize] as usize..self.starts[node as usize + 1] as usize
    }
}
