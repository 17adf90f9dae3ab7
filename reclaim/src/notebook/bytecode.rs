//! Reads compiled code, to learn which names it assigns and reads. Nothing is run.

use std::iter::successors;
use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::heap::text;

pub struct Instruction<'py> {
    pub offset: usize,
    pub operation: String,
    pub argument: Bound<'py, PyAny>,
}

impl Instruction<'_> {
    pub fn is(&self, operations: &[&str]) -> bool {
        operations.contains(&self.operation.as_str())
    }

    pub fn global_read(&self) -> Option<String> {
        text(&self.argument).filter(|_| self.is(&["LOAD_NAME", "LOAD_GLOBAL"]))
    }

    pub fn global_assigned(&self) -> Option<String> {
        text(&self.argument).filter(|_| self.is(&["STORE_NAME", "STORE_GLOBAL"]))
    }

    pub fn locals_assigned(&self) -> Vec<String> {
        let pair = || self.argument.extract::<[String; 2]>().into_iter().flatten();
        match self.operation.as_str() {
            "STORE_FAST" | "STORE_DEREF" => text(&self.argument).into_iter().collect(),
            "STORE_FAST_LOAD_FAST" => pair().take(1).collect(),
            "STORE_FAST_STORE_FAST" => pair().collect(),
            _ => Vec::new(),
        }
    }
}

pub struct Bytecode<'py> {
    pub instructions: Vec<Instruction<'py>>,
    /// From Python 3.11: ranges of offsets, and where an exception in each goes.
    handlers: Vec<(Range<usize>, usize)>,
}

impl<'py> Bytecode<'py> {
    pub fn of(code: &Bound<'py, PyAny>) -> PyResult<Self> {
        let listing = code.py().import("dis")?.call_method1("Bytecode", (code,))?;
        let mut this = Self { instructions: Vec::new(), handlers: Vec::new() };
        for instruction in listing.try_iter()? {
            let instruction = instruction?;
            this.instructions.push(Instruction {
                offset: instruction.getattr("offset")?.extract()?,
                operation: instruction.getattr("opname")?.extract()?,
                argument: instruction.getattr("argval")?,
            });
        }
        this.instructions.retain(|instruction| !instruction.is(&["EXTENDED_ARG"]));
        if let Some(entries) = listing.getattr_opt("exception_entries")? {
            for entry in entries.extract::<Vec<Bound<'py, PyAny>>>()? {
                let offset = |name| entry.getattr(name)?.extract::<usize>();
                this.handlers.push((offset("start")?..offset("end")?, offset("target")?));
            }
        }
        Ok(this)
    }

    /// Splits the instructions after the one that `frame` is running.
    fn split_at(&self, frame: &Bound<'py, PyAny>) -> PyResult<[&[Instruction<'py>]; 2]> {
        let running: usize = frame.getattr("f_lasti")?.extract()?;
        let count = self.instructions.partition_point(|instruction| instruction.offset <= running);
        Ok(self.instructions.split_at(count).into())
    }

    /// If `frame` is entering a `with` statement, whether each instruction is in its body.
    pub fn with_body(&self, frame: &Bound<'py, PyAny>) -> PyResult<Option<Vec<bool>>> {
        let [done, to_come] = self.split_at(frame)?;
        let offsets = self.instructions.iter().map(|instruction| instruction.offset);
        let is_entering = match done {
            // Python 3.10, where the body lies between this instruction and its handler.
            [.., setup] if setup.is(&["SETUP_WITH"]) => {
                let body = setup.offset..setup.argument.extract()?;
                return Ok(Some(offsets.map(|offset| body.contains(&offset)).collect()));
            }
            [.., before, last] => last.is(&["BEFORE_WITH"]) || before.is(&["LOAD_SPECIAL"]),
            _ => false,
        };
        let first = to_come.first().filter(|_| is_entering);
        let Some(exit) = first.and_then(|first| self.handler(first.offset)) else {
            return Ok(None);
        };
        // The body is not contiguous, but it is all that sends its exceptions to `__exit__`.
        let reaches_exit = |offset| {
            let handlers = successors(self.handler(offset), |&handler| self.handler(handler));
            handlers.take(self.handlers.len()).any(|handler| handler == exit)
        };
        Ok(Some(offsets.map(reaches_exit).collect()))
    }

    fn handler(&self, offset: usize) -> Option<usize> {
        let at = self.handlers.partition_point(|(range, _)| range.end <= offset);
        let (range, target) = self.handlers.get(at)?;
        range.contains(&offset).then_some(*target)
    }

    /// Whether a Python 3.14 `frame` is calling `__exit__` with no return value waiting on its
    /// stack. A `return` swaps its value beneath the call first.
    pub fn exits_without_a_value(&self, frame: &Bound<'py, PyAny>) -> PyResult<bool> {
        let [done, to_come] = self.split_at(frame)?;
        let mut earlier = done.iter().rev().filter(|instruction| !instruction.is(&["NOP"]));
        let mut follows = |operation| earlier.next().is_some_and(|step| step.is(&[operation]));
        Ok(["CALL", "LOAD_CONST", "LOAD_CONST", "LOAD_CONST"].into_iter().all(&mut follows)
            && !follows("SWAP")
            && to_come.first().is_some_and(|next| next.is(&["POP_TOP"])))
    }
}

/// The names that `pick` finds in `code`, and in the functions and comprehensions inside it.
pub fn names_in<'py>(
    code: &Bound<'py, PyAny>,
    pick: fn(&Instruction<'py>) -> Option<String>,
) -> PyResult<Vec<String>> {
    let (mut names, mut pending) = (Vec::new(), vec![code.clone()]);
    while let Some(code) = pending.pop() {
        names.extend(Bytecode::of(&code)?.instructions.iter().filter_map(pick));
        let constants = code.getattr("co_consts")?.cast_into::<PyTuple>()?;
        pending.extend(constants.iter().filter(|inner| inner.get_type().is(code.get_type())));
    }
    Ok(names)
}
