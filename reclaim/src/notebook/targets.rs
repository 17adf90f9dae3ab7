//! What the user means by a target: a variable's name, several names, or an object.

use itertools::Itertools;
use pyo3::exceptions::{PyNameError, PyValueError};
use pyo3::prelude::*;

use super::Notebook;
use crate::heap::reflect::{class_name, text};

const SIMILAR_ENOUGH: f64 = 0.8;

pub struct Target<'py> {
    pub object: Bound<'py, PyAny>,
    /// The variable that was named or, for an object, every variable bound to it.
    pub names: Vec<String>,
    /// The caller's own stack holds the object until we return.
    pub passed_itself: bool,
}

impl<'py> Target<'py> {
    /// Fails on the first unknown name, so that nothing is changed by half a command.
    pub fn resolve(
        notebook: &Notebook<'py>,
        arguments: impl IntoIterator<Item = Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Self>> {
        let variables = notebook.variables();
        let mut targets = Vec::new();
        for argument in arguments {
            let Some(typed) = text(&argument) else {
                let names = variables
                    .iter()
                    .filter(|(_, value)| value.is(&argument))
                    .map(|(name, _)| name.clone())
                    .collect();
                targets.push(Self { object: argument, names, passed_itself: true });
                continue;
            };
            if split_names(&typed).next().is_none() {
                return Err(PyValueError::new_err(
                    "a target is a variable's name or the object itself, not an empty string",
                ));
            }
            for name in split_names(&typed) {
                let (_, object) = variables
                    .iter()
                    .find(|(known, _)| known == name)
                    .ok_or_else(|| unknown(name, &variables))?;
                targets.push(Self {
                    object: object.clone(),
                    names: vec![name.to_owned()],
                    passed_itself: false,
                });
            }
        }
        Ok(targets)
    }

    pub fn label(&self) -> String {
        self.names.first().cloned().unwrap_or_else(|| format!("<{}>", class_name(&self.object)))
    }
}

/// The names in `model, opt`, `"model" 'opt'` and the like.
pub fn split_names(typed: &str) -> impl Iterator<Item = &str> {
    typed.split(|c: char| c.is_whitespace() || ",'\"".contains(c)).filter(|name| !name.is_empty())
}

fn unknown(name: &str, variables: &[(String, Bound<'_, PyAny>)]) -> PyErr {
    let similarity =
        |known: &&String| strsim::jaro_winkler(&known.to_lowercase(), &name.to_lowercase());
    let close = (variables.iter().map(|(known, _)| known))
        .filter(|known| similarity(known) >= SIMILAR_ENOUGH)
        .sorted_by(|a, b| similarity(b).total_cmp(&similarity(a)))
        .take(3)
        .join(" or ");
    let hint = if name.contains(['.', '[', '(']) {
        "For part of a variable, call the Python function with the object itself, without quotes"
            .into()
    } else if close.is_empty() {
        "For a function's local variable, pass the object itself".into()
    } else {
        format!("Did you mean {close}?")
    };
    PyNameError::new_err(format!("there is no variable {name:?}, so nothing was changed. {hint}"))
}
