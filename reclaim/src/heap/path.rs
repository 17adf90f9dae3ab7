//! Puts a holder's [`Tree`] into a few words: `losses[0..311] -> autograd graph`.

use fixedbitset::FixedBitSet;
use indexmap::IndexMap;
use itertools::{Either, Itertools};
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::iter::{BoundListIterator, BoundTupleIterator};
use pyo3::types::{PyDict, PyFunction, PyInt, PyList, PyString, PyTraceback, PyTuple, PyType};

use super::tree::LONGEST_SPINE;
use super::{
    Heap, Kind, Node, Tree, ancestry, class_name, cpython, function_name, is_frame, locals, text,
    type_attribute,
};

/// A path follows one child as long as that child has this share of the bytes.
const DOMINANT_PERCENT: u64 = 75;
const STEPS_AT_EACH_END: usize = 5;
const LISTED_BRANCHES: usize = 3;
/// A node's bytes divide there unless one child has this share of them.
const UNDIVIDED_PERCENT: u64 = 99;
const DESCRIBED_BRANCHES: usize = 6;
const KEY_CHARS: usize = 32;

#[derive(Clone)]
enum Step {
    /// An implementation detail: a cell, a `__dict__`, a traceback's next entry.
    Silent,
    Attribute(String),
    /// Shown as it is: `[3]`, `.grad`.
    Text(String),
    Local {
        function: String,
        name: String,
    },
}

/// `start` names the root at position `root`. Objects of an `opaque` kind are not taken apart.
pub fn describe(heap: &Heap<'_>, tree: &Tree, root: usize, start: &str, opaque: &[Kind]) -> String {
    describe_spine(heap, tree, &tree.spine(root).collect_vec(), 0, start, opaque)
}

/// The heaviest paths from where the bytes below `root` first divide, each with its bytes.
pub fn branches(
    heap: &Heap<'_>,
    tree: &Tree,
    root: usize,
    start: &str,
    opaque: &[Kind],
) -> Vec<(String, u64)> {
    let spine = tree.spine(root).collect_vec();
    let divides =
        |pair: &[usize]| tree.bytes(pair[1]) * 100 < tree.bytes(pair[0]) * UNDIVIDED_PERCENT;
    let Some(depth) = spine.windows(2).position(divides) else { return Vec::new() };
    let mut found: IndexMap<String, u64> = IndexMap::new();
    for child in tree.heaviest_few(spine[depth], DESCRIBED_BRANCHES) {
        let branch = spine[..=depth].iter().copied().chain(tree.spine(child)).collect_vec();
        let path = describe_spine(heap, tree, &branch, depth + 1, start, opaque);
        *found.entry(path).or_default() += tree.bytes(child);
    }
    if found.len() > 1 { found.into_iter().collect() } else { Vec::new() }
}

/// The first `fixed_steps` of the spine are followed, however few of the bytes lie that way.
fn describe_spine(
    heap: &Heap<'_>,
    tree: &Tree,
    spine: &[usize],
    fixed_steps: usize,
    start: &str,
    opaque: &[Kind],
) -> String {
    let object = |at: usize| heap.object(tree.nodes()[at]);
    let link = |pair: &[usize]| {
        heap.links(tree.nodes()[pair[0]]).find(|link| link.0 == tree.nodes()[pair[1]])
    };
    let ending = spine.windows(2).enumerate().find_map(|(depth, pair)| {
        link(pair).filter(|(_, link)| link.ends_path).map(|(_, link)| (depth, link.label))
    });
    let named = &spine[..ending.map_or(spine.len(), |(depth, _)| depth + 1)];
    let follows = |pair: &[usize]| {
        is_error_plumbing(object(pair[0]))
            || tree.bytes(pair[1]) * 100 >= tree.bytes(pair[0]) * DOMINANT_PERCENT
    };
    let is_opaque =
        |at: usize| heap.kind(tree.nodes()[at]).is_some_and(|kind| opaque.contains(&kind));
    let fork = named
        .windows(2)
        .enumerate()
        .position(|(depth, pair)| depth >= fixed_steps && !follows(pair));
    // The way to most of a model is the model; only a way to one odd thing inside it is news.
    let whole = fork.and_then(|fork| (fixed_steps..=fork).find(|&depth| is_opaque(named[depth])));
    let fork = whole.or(fork);
    let trunk = &named[..fork.map_or(named.len(), |depth| depth + 1)];

    // A `__dict__` is entered silently, and then its keys read as attributes.
    let is_namespace = |depth: usize| match depth {
        0 => heap.is_boundary(tree.nodes()[trunk[0]]),
        _ => is_namespace_of(object(trunk[depth - 1]), object(trunk[depth])),
    };
    let step_to = |depth: usize, child: usize| match link(&[trunk[depth], child]) {
        Some((_, link)) => Step::Text(link.label.into()),
        None => step(object(trunk[depth]), object(child), is_namespace(depth)),
    };

    let last_frame = trunk.iter().rposition(|&at| is_frame(object(at)));
    let (first, steps) = (last_frame.unwrap_or(0), trunk.len() - 1);
    let mut path = start.to_owned();
    for depth in first..steps {
        if depth < first + STEPS_AT_EACH_END || depth + STEPS_AT_EACH_END >= steps {
            append(&mut path, step_to(depth, trunk[depth + 1]));
        } else if depth == first + STEPS_AT_EACH_END {
            path.push_str(" … ");
        }
    }
    if fork.is_some() && whole.is_none() {
        let at = trunk[steps];
        let branches = || tree.children(at).filter(|&child| tree.bytes(child) > 0);
        if let Some(range) =
            index_range(heap, object(at), branches().map(|child| tree.nodes()[child]))
        {
            path.push_str(&range);
        } else {
            let listed = tree.heaviest_few(at, LISTED_BRANCHES).map(|child| step_to(steps, child));
            append(&mut path, merged(listed, branches().nth(LISTED_BRANCHES).is_some()));
        }
    }
    if fork.is_none() && named.len() >= LONGEST_SPINE {
        path.push_str(" …");
    }
    path + &ending.filter(|_| whole.is_none()).map_or(String::new(), |it| format!(" -> {}", it.1))
}

fn append(path: &mut String, step: Step) {
    match step {
        Step::Silent => {}
        Step::Attribute(name) => path.extend([".", &name]),
        Step::Text(text) => path.push_str(&text),
        Step::Local { function, name } => path.extend([" -> ", &function, "(): ", &name]),
    }
}

/// Several sibling steps as one: `.{model, optimizer}`.
fn merged(steps: impl Iterator<Item = Step>, there_are_more: bool) -> Step {
    let (mut function, mut names, mut keys) = (None, Vec::new(), Vec::new());
    for step in steps {
        match step {
            Step::Attribute(name) => names.push(name),
            Step::Local { function: of, name } => {
                function = Some(of);
                names.push(name);
            }
            Step::Text(text) => keys.extend(
                text.strip_prefix('[').and_then(|key| key.strip_suffix(']')).map(str::to_owned),
            ),
            Step::Silent => {}
        }
    }
    let list = |items: &[String]| {
        items.iter().map(String::as_str).chain(there_are_more.then_some("…")).unique().join(", ")
    };
    match function {
        Some(function) => Step::Local { function, name: list(&names) },
        None if names.len() > 1 => Step::Attribute(format!("{{{}}}", list(&names))),
        None if keys.iter().any(|key| !key.starts_with('<')) => {
            Step::Text(format!("[{}]", list(&keys)))
        }
        None => Step::Silent,
    }
}

fn is_error_plumbing(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyTraceback>() || object.is_instance_of::<PyBaseException>()
}

fn is_namespace_of(owner: &Bound<'_, PyAny>, object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyDict>()
        && (owner.is_instance_of::<PyType>()
            || cpython::instance_dict(owner).is_some_and(|dict| dict.is(object)))
}

fn items<'py>(
    sequence: &Bound<'py, PyAny>,
) -> Option<Either<BoundListIterator<'py>, BoundTupleIterator<'py>>> {
    match (sequence.cast::<PyList>(), sequence.cast::<PyTuple>()) {
        (Ok(list), _) => Some(Either::Left(list.iter())),
        (_, Ok(tuple)) => Some(Either::Right(tuple.iter())),
        _ => None,
    }
}

fn index_range(
    heap: &Heap<'_>,
    sequence: &Bound<'_, PyAny>,
    wanted: impl Iterator<Item = Node>,
) -> Option<String> {
    let items = items(sequence)?;
    let wanted: FixedBitSet = wanted.map(|node| node as usize).collect();
    let is_wanted = |item| heap.node_of(&item).is_some_and(|node| wanted.contains(node as usize));
    let mut positions = items.positions(is_wanted);
    let first = positions.next()?;
    Some(format!("[{first}..{}]", positions.next_back().unwrap_or(first)))
}

fn step<'py>(
    parent: &Bound<'py, PyAny>,
    child: &Bound<'py, PyAny>,
    parent_is_namespace: bool,
) -> Step {
    let key_in = |dict: &Bound<'py, PyDict>| {
        dict.iter().find(|(_, value)| value.is(child)).map(|(key, _)| key)
    };
    let found = if is_namespace_of(parent, child) {
        None
    } else if let Ok(dict) = parent.cast::<PyDict>() {
        key_in(dict).map(|key| match text(&key).filter(|_| parent_is_namespace) {
            Some(name) => Step::Attribute(name),
            None => Step::Text(format!("[{}]", key_text(&key))),
        })
    } else if let Some(mut items) = items(parent) {
        items.position(|item| item.is(child)).map(|index| Step::Text(format!("[{index}]")))
    } else if let Some(frame) = frame_of(parent) {
        local_step(&frame, child)
    } else if parent.is_instance_of::<PyFunction>() {
        let holds = |name: &&str| parent.getattr(*name).is_ok_and(|value| value.is(child));
        let name = ["__closure__", "__defaults__", "__kwdefaults__"].into_iter().find(holds);
        name.map(|name| Step::Attribute(name.into()))
    } else {
        let name = cpython::instance_dict(parent).and_then(|dict| text(&key_in(&dict)?));
        name.or_else(|| slot_name(parent, child)).map(Step::Attribute)
    };
    found.unwrap_or(Step::Silent)
}

fn frame_of<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    let generator = object.py().import("types").ok()?.getattr("GeneratorType").ok()?;
    let frame = if object.get_type().is(&generator) {
        object.getattr("gi_frame").ok()?
    } else {
        object.clone()
    };
    Some(frame).filter(is_frame)
}

fn local_step<'py>(frame: &Bound<'py, PyAny>, child: &Bound<'py, PyAny>) -> Option<Step> {
    let (name, _) = locals(frame).ok()?.into_iter().find(|(_, value)| value.is(child))?;
    Some(Step::Local { function: function_name(frame).ok()?, name })
}

/// The name of the `__slots__` entry or native member, such as `__self__`, that holds `child`.
fn slot_name<'py>(parent: &Bound<'py, PyAny>, child: &Bound<'py, PyAny>) -> Option<String> {
    let member = parent.py().import("types").ok()?.getattr("MemberDescriptorType").ok()?;
    ancestry(parent).iter().find_map(|class| {
        let entries = type_attribute(class, "__dict__")?.call_method0("items").ok()?;
        entries.try_iter().ok()?.find_map(|entry| {
            let (name, descriptor): (String, Bound<'py, PyAny>) = entry.ok()?.extract().ok()?;
            let value = descriptor
                .get_type()
                .is(&member)
                .then(|| descriptor.call_method1("__get__", (parent,)))?;
            value.ok()?.is(child).then_some(name)
        })
    })
}

fn key_text(key: &Bound<'_, PyAny>) -> String {
    let is_plain = key.is_exact_instance_of::<PyString>() || key.is_exact_instance_of::<PyInt>();
    match is_plain
        .then(|| key.repr().ok())
        .flatten()
        .map(|repr| repr.to_string_lossy().into_owned())
    {
        Some(repr) if repr.chars().count() > KEY_CHARS => {
            repr.chars().take(KEY_CHARS).chain(['…']).collect()
        }
        Some(repr) => repr,
        None => format!("<{}>", class_name(key)),
    }
}
