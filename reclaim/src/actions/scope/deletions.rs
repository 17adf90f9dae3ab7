//! Decides which of a block's variables go, and says why any that hold memory stay.

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::PyFunction;
use rustc_hash::FxHashSet;

use crate::actions::run::Run;
use crate::heap::{Node, stack, threads};
use crate::notebook::bytecode::{Instruction, names_in};
use crate::notebook::{Block, Notebook, Target};
use crate::survey::Survey;

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Block,
    /// The block assigns it, but it was there before.
    Older,
    /// It appeared while the block ran, but the block does not assign it.
    Elsewhere,
}

impl Origin {
    /// `None` for a variable that has nothing to do with the block.
    pub fn new(is_assigned: bool, is_new: bool) -> Option<Self> {
        match (is_assigned, is_new) {
            (true, true) => Some(Self::Block),
            (true, false) => Some(Self::Older),
            (false, true) => Some(Self::Elsewhere),
            (false, false) => None,
        }
    }
}

pub struct Variable<'py> {
    pub name: String,
    pub value: Bound<'py, PyAny>,
    pub origin: Origin,
    pub is_local: bool,
}

/// The names to delete.
#[derive(Default)]
pub struct Deletions {
    pub globals: FxHashSet<String>,
    pub locals: Vec<String>,
}

impl Deletions {
    pub fn decide<'py>(
        run: &mut Run<'py>,
        block: &Block,
        frame: Option<&Bound<'py, PyAny>>,
        variables: Vec<Variable<'py>>,
        kept: Vec<Target<'py>>,
    ) -> PyResult<Self> {
        let mut this = Self::default();
        if variables.is_empty() {
            return Ok(this);
        }
        let values = variables.iter().map(|variable| Target::nameless(variable.value.clone()));
        let targets = values.chain(kept).collect_vec();
        let (values, kept) = targets.split_at(variables.len());
        let survey = run.survey_variables(&targets)?;
        let needed = names_read_by(&survey, kept)?;
        let contested = assigned_by_others(&run.notebook, block, frame)?;

        let mut staying = Vec::new();
        for (variable, value) in variables.into_iter().zip(values) {
            if !survey.holds_memory(value) {
                continue;
            }
            let Variable { name, origin, is_local, .. } = variable;
            let reason = match origin {
                Origin::Older => "older than the block",
                Origin::Elsewhere => "imported, or assigned outside the block's own code",
                Origin::Block if needed.contains(&name) => "read by a function that is kept",
                Origin::Block if is_local => {
                    this.locals.push(name);
                    continue;
                }
                Origin::Block if contested.contains(&name) => "also assigned by another function",
                Origin::Block => {
                    this.globals.insert(name);
                    continue;
                }
            };
            staying.push((reason, name));
        }
        for (reason, names) in staying.into_iter().into_group_map().into_iter().sorted() {
            run.notes.add(format!("not deleted, being {reason}: {}", names.join(", ")));
        }
        Ok(this)
    }
}

/// The variables that the user's functions read, among all that `kept` leads to.
fn names_read_by<'py>(survey: &Survey<'py>, kept: &[Target<'py>]) -> PyResult<FxHashSet<String>> {
    let (heap, namespace) = (&survey.heap, survey.notebook.innermost_namespace());
    let mut pending: Vec<Node> = kept.iter().filter_map(|it| heap.node_of(&it.object)).collect();
    let (mut seen, mut names) = (FixedBitSet::with_capacity(heap.len()), FxHashSet::default());
    while let Some(node) = pending.pop() {
        if heap.is_boundary(node) || seen.put(node as usize) {
            continue;
        }
        pending.extend(heap.children(node));
        let object = heap.object(node);
        if !object.is_instance_of::<PyFunction>() || !object.getattr("__globals__")?.is(namespace) {
            continue;
        }
        let code = object.getattr("__code__")?;
        names.extend(code.getattr("co_freevars")?.extract::<Vec<String>>()?);
        for name in names_in(&code, Instruction::global_read)? {
            pending.extend(namespace.get_item(&name)?.and_then(|value| heap.node_of(&value)));
            names.insert(name);
        }
    }
    Ok(names)
}

/// The globals whose present value may be another thread's: those that its running code assigns,
/// or a function that the block could have started in one.
fn assigned_by_others<'py>(
    notebook: &Notebook<'py>,
    block: &Block,
    frame: Option<&Bound<'py, PyAny>>,
) -> PyResult<FxHashSet<String>> {
    let (namespace, mut codes) = (notebook.innermost_namespace(), Vec::new());
    for name in block.inputs.union(&block.globals) {
        if let Some(value) = namespace.get_item(name)?
            && value.is_instance_of::<PyFunction>()
            && value.getattr("__globals__")?.is(namespace)
        {
            codes.push(value.getattr("__code__")?);
        }
    }
    let others = threads(namespace.py())?.into_iter().filter(|thread| !thread.is_ours);
    for running in others.flat_map(|thread| stack(thread.innermost)) {
        if running.getattr("f_globals")?.is(namespace) {
            codes.push(running.getattr("f_code")?);
        }
    }
    let own = frame.map(|frame| frame.getattr("f_code")).transpose()?;
    codes.retain(|code| own.as_ref().is_none_or(|own| !own.is(code)));
    codes.iter().map(|code| names_in(code, Instruction::global_assigned)).flatten_ok().collect()
}
