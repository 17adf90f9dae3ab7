//! Edges in compressed rows: four bytes a node and four an edge.

use fixedbitset::FixedBitSet;

pub type Node = u32;

pub struct Adjacency {
    /// Row `n` is `targets[starts[n]..starts[n + 1]]`.
    starts: Vec<u32>,
    targets: Vec<Node>,
}

impl Adjacency {
    pub fn new() -> Self {
        Self { starts: vec![0], targets: Vec::new() }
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

    pub fn end_row(&mut self) {
        self.starts.push(self.targets.len() as u32);
    }

    pub fn of(&self, node: Node) -> &[Node] {
        &self.targets[self.starts[node as usize] as usize..self.starts[node as usize + 1] as usize]
    }

    pub fn replace_last_edge(&mut self, node: Node, target: Node) {
        self.targets[self.starts[node as usize + 1] as usize - 1] = target;
    }

    /// The same edges turned round. Each row comes out sorted.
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
        Self { starts, targets }
    }

    pub fn reachable(
        &self,
        from: impl Iterator<Item = Node>,
        enters: impl Fn(Node) -> bool,
    ) -> FixedBitSet {
        let mut seen = FixedBitSet::with_capacity(self.rows());
        let mut pending: Vec<Node> = from.filter(|&node| !seen.put(node as usize)).collect();
        while let Some(node) = pending.pop() {
            pending.extend(
                self.of(node).iter().filter(|&&next| enters(next) && !seen.put(next as usize)),
            );
        }
        seen
    }
}
