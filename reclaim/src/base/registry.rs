//! Finds the implementations of a trait, so that no caller names a framework.

use std::ops::Deref;

use inventory::Collect;
use itertools::Itertools;
use pyo3::prelude::*;

use super::{Notes, imported, split_fatal};

/// A framework, or a part of the process that has memory of its own.
#[derive(Clone, Copy, PartialEq)]
pub struct Provider {
    /// How reports call it.
    pub name: &'static str,
    /// It is asked only once the user has imported this.
    pub module: Option<&'static str>,
}

impl Provider {
    pub const fn framework(name: &'static str, module: &'static str) -> Self {
        Self { name, module: Some(module) }
    }

    pub const fn built_in(name: &'static str) -> Self {
        Self { name, module: None }
    }
}

/// One provider's implementation of the trait `T`. Unless the trait says otherwise, no method may
/// import the framework, start it, or create a CUDA context.
pub struct Registered<T: ?Sized + 'static> {
    pub provider: Provider,
    pub implementation: &'static T,
}

impl<T: ?Sized> Deref for Registered<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.implementation
    }
}

/// `register!(Acme as ACME => HeapHooks, Pool)` makes the value `Acme` answer for those traits.
macro_rules! register {
    ($value:ident as $provider:expr => $($trait:ident),+) => {$(
        inventory::submit!($crate::base::Registered::<dyn $trait> {
            provider: $provider,
            implementation: &$value,
        });
    )+};
}

/// By name. The built-in providers come last, as frameworks draw their memory from them.
pub fn all<T: ?Sized>() -> impl Iterator<Item = &'static Registered<T>>
where
    Registered<T>: Collect,
{
    let all = inventory::iter::<Registered<T>>();
    all.sorted_by_key(|it| (it.provider.module.is_none(), it.provider.name))
}

pub fn active<T: ?Sized>(py: Python<'_>) -> impl Iterator<Item = &'static Registered<T>>
where
    Registered<T>: Collect,
{
    all().filter(move |it| it.provider.module.is_none_or(|module| imported(py, module).is_some()))
}

/// Puts one question to every active provider. One that fails costs a note and stops nothing.
pub fn ask<T: ?Sized + 'static, Answer>(
    py: Python<'_>,
    notes: &mut Notes,
    task: &str,
    mut question: impl FnMut(&'static Registered<T>) -> PyResult<Answer>,
) -> PyResult<Vec<Answer>>
where
    Registered<T>: Collect,
{
    let mut answers = Vec::new();
    for asked in active(py) {
        match split_fatal(py, question(asked))? {
            Ok(answer) => answers.push(answer),
            Err(error) => notes.add_failure(asked.provider.name, task, &error),
        }
    }
    Ok(answers)
}
