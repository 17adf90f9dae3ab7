//! Each structure against a plain model of it, on seeded random input.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use fixedbitset::FixedBitSet;
use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyList};

use super::buffers::Buffers;
use super::graph::Adjacency;
use super::holder_sets::HolderSets;
use super::index::AddressIndex;
use super::{Buffer, Findings, HolderId, Inspector, Kind, Node, Ownership, Pattern, Walk};
use crate::base::Place;

fn seeds() -> impl Iterator<Item = Rng> {
    (0..200).map(Rng::with_seed)
}

fn random_rows(rng: &mut Rng, nodes: Node) -> Vec<Vec<Node>> {
    let mut row = || (0..rng.usize(..3)).map(|_| rng.u32(..nodes)).collect();
    (0..nodes).map(|_| row()).collect()
}

fn reach(rows: &[Vec<Node>], start: Node) -> BTreeSet<Node> {
    let (mut seen, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(node) = pending.pop() {
        if seen.insert(node) {
            pending.extend(&rows[node as usize]);
        }
    }
    seen
}

#[test]
fn edges_can_be_appended_reversed_and_followed() {
    for mut rng in seeds() {
        let nodes = rng.u32(1..30);
        let (mut rows, mut graph) = (random_rows(&mut rng, nodes), Adjacency::new());
        // The first edge of each row has a label, which must stay with it.
        let labelled = rows.iter().map(|row| row.first().map(|&it| (it, 7))).collect_vec();
        for row in &rows {
            row.iter().take(1).for_each(|&target| graph.push_labelled(target, 7));
            row.iter().skip(1).for_each(|&target| graph.push(target));
            graph.end_row();
        }
        let late = (0..rng.usize(..20)).map(|_| (rng.u32(..nodes), rng.u32(..nodes))).collect_vec();
        late.iter().for_each(|&(source, target)| rows[source as usize].push(target));
        graph.append(late);

        let reversed = graph.reversed();
        for (node, row) in (0..).zip(&rows) {
            assert_eq!(graph.of(node), row);
            assert!(graph.labelled(node).eq(labelled[node as usize]));
            let edges =
                (0..).zip(&rows).flat_map(|(from, row)| row.iter().map(move |&to| (from, to)));
            let parents = edges.filter(|edge| edge.1 == node).map(|edge| edge.0).collect_vec();
            assert_eq!(reversed.of(node), parents);
            let found = graph.reachable([node].into_iter(), |_| true);
            assert!(found.ones().map(|node| node as Node).eq(reach(&rows, node)));
        }
    }
}

#[test]
fn an_address_keeps_its_first_number() {
    for mut rng in seeds() {
        let (mut index, mut model) = (AddressIndex::default(), BTreeMap::new());
        let mut key = || (rng.usize(..3) << 40) + rng.usize(..5000) * 32;
        for next in 0..500 {
            let (inserted, sought) = (key(), key());
            let position = index.position(inserted);
            assert_eq!(index.get_or_insert(position, next), *model.entry(inserted).or_insert(next));
            assert_eq!(index.get(sought), model.get(&sought).copied());
        }
    }
}

#[test]
fn overlapping_buffers_count_each_byte_once() {
    for mut rng in seeds() {
        let random = |_| Buffer::new(Place::Gpu(0), rng.usize(1..300), rng.u64(1..60));
        let (all, mut buffers) = ((0..40).map(random).collect_vec(), Buffers::default());
        (0..).zip(&all).for_each(|(node, &buffer)| buffers.push(node, buffer));
        let enclosed = buffers.merge_overlaps(|_| true);

        let covered = all.iter().flat_map(|buffer| buffer.range()).unique().count();
        assert_eq!(buffers.iter().map(|(_, buffer)| buffer.bytes).sum::<u64>(), covered as u64);
        assert_eq!(enclosed.len() + buffers.iter().count(), all.len());
        for (inner, outer) in enclosed {
            assert!(buffers.get(inner).is_none() && buffers.get(outer).is_some());
            let (inner, outer) = (all[inner as usize].range(), all[outer as usize].range());
            assert!(outer.start <= inner.start && inner.end <= outer.end);
        }
    }
}

#[test]
fn unions_of_holders_have_the_right_members_and_totals() {
    const HOLDERS: HolderId = 150;
    for mut rng in seeds() {
        let (mut sets, mut model) = (HolderSets::new(), vec![BTreeSet::new()]);
        for _ in 0..60 {
            let parts = (0..rng.usize(..4)).map(|_| rng.u32(..sets.len() as u32)).collect_vec();
            let more = (0..rng.usize(..20)).map(|_| rng.u32(..HOLDERS)).collect_vec();
            let inherited = parts.iter().flat_map(|&part| &model[part as usize]);
            let members: BTreeSet<HolderId> = inherited.chain(&more).copied().collect();
            let set = sets.union(&parts, &more);
            assert!(sets.members(set).iter().eq(&members));
            model.resize(sets.len(), members);
        }
        let weights = model.iter().map(|_| rng.u64(..1000)).collect_vec();
        let total =
            |id| model.iter().zip(&weights).filter(|it| it.0.contains(&id)).map(|it| it.1).sum();
        let expected: Vec<u64> = (0..HOLDERS).map(total).collect();
        assert_eq!(sets.totals(HOLDERS as usize, weights.clone()), expected);
    }
}

struct ByteArrays<'py>(Python<'py>);

impl<'py> Inspector<'py> for ByteArrays<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        vec![(Pattern::Subclass(self.0.get_type::<PyByteArray>()), Kind::default())]
    }

    fn inspect(&self, _: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()> {
        found.buffer(Buffer::new(Place::Gpu(0), 0, 1));
        Ok(())
    }
}

#[test]
fn a_buffers_holders_are_the_roots_that_reach_it() -> PyResult<()> {
    Python::initialize();
    Python::attach(|py| {
        for mut rng in seeds() {
            let nodes = rng.u32(1..80);
            let rows = random_rows(&mut rng, nodes);
            let arrays = rows.iter().map(|_| PyByteArray::new(py, b"1")).collect_vec();
            let lists: Vec<_> =
                arrays.iter().map(|array| PyList::new(py, [array])).try_collect()?;
            for (list, row) in lists.iter().zip(&rows) {
                row.iter().try_for_each(|&target| list.append(&lists[target as usize]))?;
            }
            let roots = (0..rng.usize(..70)).map(|_| rng.u32(..nodes)).collect_vec();
            let mut walk = Walk::new(py, vec![Box::new(ByteArrays(py))], &[], &[], 1 << 30, &drop);
            let starts = roots.iter().filter_map(|&it| walk.add(&lists[it as usize])).collect_vec();
            let heap = walk.finish()?;
            let ownership = Ownership::new(&heap, starts.into_iter().zip(0..), FixedBitSet::new())?;

            let reaches = roots.iter().map(|&root| reach(&rows, root)).collect_vec();
            for (at, array) in (0..).zip(&arrays) {
                let expected = reaches.iter().positions(|reach| reach.contains(&at));
                let found = heap.node_of(array).map_or(Vec::new(), |node| ownership.holders(node));
                assert!(found.into_iter().map(|id| id as usize).eq(expected));
            }
        }
        Ok(())
    })
}
