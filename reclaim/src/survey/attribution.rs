//! Decides whom to blame for what the plain roots do not settle.

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use super::{Holder, lru_caches};
use crate::base::Role;
use crate::heap::{Heap, HolderId, Node, Ownership, class_name, defining_module, definition_text};
use crate::notebook::CELL_RESULT;

pub fn attribute<'py>(
    heap: &Heap<'py>,
    holders: &mut Vec<Holder<'py>>,
    mut caches: Vec<Holder<'py>>,
    corrections: &FxHashMap<Node, isize>,
    extent: super::Extent,
) -> pyo3::PyResult<Ownership> {
    holders.retain(|holder| {
        holder.role != Role::Library || holder.nodes().any(|node| heap.reaches_buffer(node))
    });

    let mut private = FixedBitSet::with_capacity(heap.len());
    caches.extend(lru_caches::of_modules(heap, holders));
    private.extend(caches.iter().flat_map(Holder::nodes).map(|node| node as usize));
    for module in holders.iter_mut().filter(|holder| holder.role == Role::Library) {
        private.extend(definitions(heap, module).into_iter().map(|node| node as usize));
    }
    for holder in holders.iter_mut().filter(|holder| holder.role != Role::Library) {
        holder.entries.retain(|entry| !private.contains(entry.object as usize));
    }
    holders.extend(caches);
    if extent == super::Extent::AfterCell {
        private.extend(cell_results(heap, holders).map(|node| node as usize));
    }

    let entries =
        holders.iter().zip(0..).flat_map(|(holder, id)| holder.nodes().map(move |node| (node, id)));
    let mut ownership = Ownership::new(heap, entries, private)?;

    // What no root reaches is held by native code if its count says so, and is garbage otherwise.
    let unowned =
        |ownership: &Ownership, node: Node| !ownership.is_held(node) && !heap.is_boundary(node);
    let mut native = Holder::new(Role::Native, "native code");
    for node in heap.nodes_reaching_buffers().filter(|&node| {
        unowned(&ownership, node)
            && heap.unseen_references(node) + corrections.get(&node).unwrap_or(&0) > 0
    }) {
        native.add(node, None);
    }
    ownership.claim_rest(heap, native.nodes(), holders.len() as HolderId);
    holders.push(native);

    let garbage: Vec<Node> =
        heap.nodes_reaching_buffers().filter(|&node| unowned(&ownership, node)).collect();
    ownership.claim_rest(heap, garbage.into_iter(), holders.len() as HolderId);
    holders.push(Holder::new(Role::Garbage, "garbage in reference cycles"));
    Ok(ownership)
}

/// The shell's records of finished cells. If a cell awaited, the event loop holds its record too,
/// but only until the kernel has replied.
fn cell_results(heap: &Heap<'_>, holders: &[Holder<'_>]) -> impl Iterator<Item = Node> {
    let hidden = holders.iter().filter(|holder| holder.role == Role::Hidden);
    hidden.flat_map(Holder::nodes).filter(|&node| class_name(heap.object(node)) == CELL_RESULT)
}

/// The classes and functions that a module defines. What they hold is the module's, and not
/// that of every variable which is an instance. They become entries of the module.
fn definitions(heap: &Heap<'_>, module: &mut Holder<'_>) -> Vec<Node> {
    let globals = module.nodes().filter(|&node| heap.is_boundary(node));
    let members = globals.flat_map(|node| heap.children(node)).copied();
    let members: Vec<Node> = members.filter(|&node| heap.reaches_buffer(node)).collect();
    let mut found = Vec::new();
    for node in members {
        let object = heap.object(node);
        if defining_module(object).as_ref() == Some(&module.name) {
            module.add(
                node,
                definition_text(object, "__name__").map(|name| format!("{}.{name}", module.name)),
            );
            found.push(node);
        }
    }
    found
}
