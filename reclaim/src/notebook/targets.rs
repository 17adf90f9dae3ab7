//! What the user means by a target: a variable's name, several names, or an object.

use itertools::Itertools;
use pyo3::exceptions::{PyNameError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple};

use super::{Caller, Notebook};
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
        let (variables, caller) = (notebook.variables(), Caller::current(notebook));
        let mut targets = Vec::new();
        for argument in arguments {
            let Some(typed) = typed_names(&argument) else {
                if argument.is_none()
                    || argument.is_instance_of::<PyInt>()
                    || argument.is_instance_of::<PyFloat>()
                {
                    return Err(PyTypeError::new_err(format!(
                        "a target is a variable's name or an object that holds memory, not {argument}. \
                         If you have already set that variable to None, run free_all()"
                    )));
                }
                targets.push(Self::itself(argument, &variables));
                continue;
            };
            if split_names(&typed).next().is_none() {
                return Err(PyValueError::new_err(
                    "a target is a variable's name or the object itself, not an empty string",
                ));
            }
            for name in split_names(&typed) {
                let global =
                    variables.iter().find(|(known, _)| known == name).map(|(_, object)| object);
                let own =
                    caller.as_ref().map(|caller| caller.own_variable(name)).transpose()?.flatten();
                targets.push(match own.filter(|own| global.is_none_or(|global| !own.is(global))) {
                    Some(own) => Self { object: own, names: Vec::new(), passed_itself: true },
                    None => {
                        let object = global.ok_or_else(|| unknown(name, &variables))?.clone();
                        Self { object, names: vec![name.to_owned()], passed_itself: false }
                    }
                });
            }
        }
        Ok(targets)
    }

    fn itself(object: Bound<'py, PyAny>, variables: &[(String, Bound<'py, PyAny>)]) -> Self {
        let names = variables
            .iter()
            .filter(|(_, value)| value.is(&object))
            .map(|(name, _)| name.clone())
            .collect();
        Self { object, names, passed_itself: true }
    }

    pub fn label(&self) -> String {
        self.names.first().cloned().unwrap_or_else(|| format!("<{}>", class_name(&self.object)))
    }
}

/// A string, or a list or tuple of nothing but strings.
fn typed_names(argument: &Bound<'_, PyAny>) -> Option<String> {
    if !argument.is_exact_instance_of::<PyList>() && !argument.is_exact_instance_of::<PyTuple>() {
        return text(argument);
    }
    let names: Vec<String> =
        argument.try_iter().ok()?.map(|name| text(&name.ok()?)).collect::<Option<_>>()?;
    (!names.is_empty()).then(|| names.join(" "))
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
        "holders() lists the variables that hold memory".into()
    } else {
        format!("Did you mean {close}?")
    };
    PyNameError::new_err(format!("there is no variable {name:?}, so nothing was changed. {hint}"))
}
