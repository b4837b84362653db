//! A module's training and evaluation graphs, over one set of weights.

use std::collections::BTreeMap;
use std::path::Path;

use tch::{Kind, Tensor};

use super::archive::{Archive, StoredTensor};
use super::program::{Input, Program};
use crate::device::{Floats, all_finite};
use crate::nn::weights::Reader;
use crate::{Error, Result};

const TRAINING: &str = "train.pt2";
const EVALUATION: &str = "eval.pt2";
/// The weights, where the archives hold none.
const WEIGHTS: &str = "model.safetensors";
pub(in crate::nn) const EXPORTED_FILES: [&str; 3] = [TRAINING, EVALUATION, WEIGHTS];

pub(super) struct Module {
    /// The first is for training and the last for evaluation. A lone one is for both.
    pub(super) programs: Vec<Program>,
    pub(super) tensors: Vec<StateTensor>,
    /// Each tensor's index, by each of its names.
    pub(super) indices: BTreeMap<String, usize>,
    pub(super) warnings: Vec<String>,
}

/// A parameter or a buffer.
pub(super) struct StateTensor {
    /// A tied tensor has several names.
    pub(super) names: Vec<String>,
    pub(super) stored: StoredTensor,
    pub(super) is_parameter: bool,
}

/// Checks that the graphs at `path` can be run, and returns the warnings that a run would give.
pub(crate) fn check_exported(path: &Path) -> Result<Vec<String>> {
    Module::read(path).map(|module| module.warnings)
}

impl Module {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let paths = if path.is_dir() {
            vec![path.join(TRAINING), path.join(EVALUATION)]
        } else {
            vec![path.to_owned()]
        };
        if let Some(missing) = paths.iter().find(|file| path.is_dir() && !file.exists()) {
            return Err(Error::settings(format!(
                "{missing:?} is missing; give a folder with {TRAINING} and {EVALUATION}, such as `epochflow import` makes"
            )));
        }
        let mut module = Self {
            programs: Vec::new(),
            tensors: Vec::new(),
            indices: BTreeMap::new(),
            warnings: Vec::new(),
        };
        for path in paths {
            let added =
                Program::read(&path, &mut Archive::open(&path)?).and_then(|program| module.add(program));
            added.map_err(|error| error.within(format!("{path:?}")))?;
        }
        Ok(module)
    }

    fn add(&mut self, program: Program) -> Result<()> {
        for input in &program.inputs {
            let Input::State { name, stored, is_parameter } = input else { continue };
            if self.programs.is_empty() {
                self.add_tensor(name, stored, *is_parameter)?;
            } else if self
                .indices
                .get(name)
                .is_none_or(|&index| self.tensors[index].stored.shape != stored.shape)
            {
                return Err(Error::data(format!(
                    "its {name:?} is not that of {TRAINING}; export both from one module"
                )));
            }
        }
        self.warnings.extend(program.warnings());
        self.programs.push(program);
        Ok(())
    }

    fn add_tensor(&mut self, name: &str, stored: &StoredTensor, is_parameter: bool) -> Result<()> {
        if is_parameter && stored.kind != Kind::Float {
            return Err(Error::data(format!(
                "{name:?} is {:?}; export the module after calling float()",
                stored.kind
            )));
        }
        let is_tied = |other: &StateTensor| other.stored == *stored && !stored.shape.contains(&0);
        let index = self.tensors.iter().position(is_tied).unwrap_or_else(|| {
            self.tensors.push(StateTensor { names: Vec::new(), stored: stored.clone(), is_parameter });
            self.tensors.len() - 1
        });
        self.tensors[index].names.push(name.to_owned());
        self.indices.insert(name.to_owned(), index);
        Ok(())
    }

    /// Reads the value of each of the tensors.
    pub(super) fn values(&self) -> Result<Vec<Tensor>> {
        let path = &self.programs[0].path;
        let mut archive = Archive::open(path)?;
        if self.tensors.iter().any(|tensor| archive.has(&tensor.stored)) {
            let values = self.tensors.iter().map(|tensor| tensor.checked(archive.tensor(&tensor.stored)?));
            return values.collect::<Result<_>>().map_err(|error| error.within(format!("{path:?}")));
        }
        if self.tensors.is_empty() {
            return Ok(Vec::new());
        }
        let path = path.with_file_name(WEIGHTS);
        let mut file = Reader::open(&path)?;
        let values = self.tensors.iter().map(|tensor| {
            let fits = |name: &&String| file.shape(name).as_ref() == Some(&tensor.stored.shape);
            let name = tensor.names.iter().find(fits).ok_or_else(|| {
                let StateTensor { names, stored, .. } = tensor;
                Error::data(format!(
                    "it has no {:?} of the shape {:?}; import the model again",
                    names[0], stored.shape
                ))
            })?;
            tensor.checked(file.read(name)?.f_to_kind(tensor.stored.kind)?)
        });
        values.collect::<Result<_>>().map_err(|error| error.within(format!("{path:?}")))
    }
}

impl StateTensor {
    fn checked(&self, value: Tensor) -> Result<Tensor> {
        if self.is_parameter && !all_finite(&Floats::new(value.shallow_clone())?) {
            return Err(Error::data(format!(
                "the parameter {:?} is not finite; start from other weights",
                self.names[0]
            )));
        }
        Ok(value)
    }
}
