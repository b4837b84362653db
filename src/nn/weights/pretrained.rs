//! Loads initial weights from a file that another model or library may have written.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tch::Tensor;

use super::handle::{Weights, matches_any};
use super::origin::LORA;
use super::safetensors::Reader;
use crate::device::bytes_of;
use crate::wording::counted;
use crate::{Error, Result};

const INDEX: &str = "model.safetensors.index.json";
/// The weights of a run directory, and of a Hugging Face folder.
pub(crate) const MODEL: &str = "model.safetensors";
pub(crate) const CHECKPOINT_WEIGHTS: &str = "weights.safetensors";
const AFRESH: &str = "to start it afresh, name it in --new-weights";

/// How a file's names and layouts differ from the model's.
#[derive(Clone, Debug, Default)]
pub(crate) struct Conversion {
    /// Each pair is a text to find in the file's names, and its replacement.
    pub(crate) renames: Vec<(String, String)>,
    /// The patterns of the model's matrices that the file holds transposed.
    pub(crate) transposed: Vec<String>,
}

/// Returns the weights in `path`, if that is a run directory, a checkpoint or a Hugging Face folder, and otherwise `path`.
pub(crate) fn weights_file(path: &Path) -> PathBuf {
    if !path.is_dir() {
        return path.to_owned();
    }
    let files = [INDEX, MODEL, CHECKPOINT_WEIGHTS].map(|name| path.join(name));
    files.into_iter().find(|file| file.is_file()).unwrap_or_else(|| path.join(MODEL))
}

/// The tensors of one file, or of all shards of an index.
struct Stored {
    files: Vec<Reader<File>>,
    /// Each tensor's file and its name there, by the name that the model is to know it by.
    places: BTreeMap<String, (usize, String)>,
}

impl Weights {
    /// Loads every tensor but those that match one of `new`. Returns warnings about the file's origin, and about
    /// what it has left there.
    pub(crate) fn load(&self, path: &Path, new: &[String], conversion: &Conversion) -> Result<Vec<String>> {
        for (flag, patterns) in [("--new-weights", new), ("--transpose-weights", &conversion.transposed)] {
            if let Some(unused) =
                patterns.iter().find(|one| !self.shapes().any(|(name, _)| self.matches(one, name)))
            {
                return Err(Error::settings(format!(
                    "no tensor of the model matches {unused:?}; check {flag}"
                )));
            }
        }
        let stored = Stored::open(path)?;
        let warnings =
            self.load_stored(stored, new, conversion).map_err(|error| error.within(format!("{path:?}")))?;
        Ok(warnings.into_iter().map(|warning| format!("{path:?} {warning}")).collect())
    }

    fn load_stored(
        &self,
        mut stored: Stored,
        new: &[String],
        conversion: &Conversion,
    ) -> Result<Vec<String>> {
        stored.convert_names(self, &conversion.renames)?;
        let fresh = self.fresh_adapters(&stored, new).map_err(|problem| {
            Error::settings(format!(
                "{problem}; give the same LoRA settings, or start from the merged weights"
            ))
        })?;
        let mut warnings = self.warnings_about_origin(&stored, new);
        for (name, shape) in self.shapes() {
            let is_among = |patterns: &[String]| patterns.iter().any(|pattern| self.matches(pattern, name));
            if is_among(new) || fresh.contains(name) {
                continue;
            }
            let present: Vec<_> =
                self.names_of(name).filter(|name| stored.places.contains_key(*name)).collect();
            let Some((first, others)) = present.split_first() else {
                return Err(stored.missing(self, name, shape));
            };
            if let Some(table) = self.sharded_index(name) {
                if is_among(&conversion.transposed) {
                    return Err(Error::settings(format!(
                        "the sharded table {name:?} is read row by row, so it cannot be transposed; save it as {shape:?}"
                    )));
                }
                let (file, stored_name) = &stored.places[*first];
                let file = &mut stored.files[*file];
                check_shape(name, &file.shape(stored_name).unwrap_or_default(), shape, false)?;
                self.scatter_table(table, file, stored_name)?;
                continue;
            }
            let mut value = stored.read(first)?;
            for other in others {
                if bytes_of(&stored.read(other)?)? != bytes_of(&value)? {
                    warnings.push(format!("has other values for {other:?} than for {first:?}, which the model ties; it takes the latter's"));
                }
            }
            let transposes = value.dim() == 2 && is_among(&conversion.transposed);
            if transposes {
                value = value.f_tr()?;
            }
            check_shape(name, &value.size(), shape, transposes)?;
            self.set(name, &value)?;
        }
        self.check_finite()?;
        let unused: Vec<_> = stored.places.keys().filter(|name| !self.has(name)).collect();
        if !unused.is_empty() {
            warnings.push(format!(
                "has {} that the model does not use: {}; check that it is the model you meant",
                counted(unused.len(), "tensor"),
                summarise(&unused)
            ));
        }
        Ok(warnings)
    }

    /// Returns the adapters' tensors that start afresh, as all do in PEFT on weights that have none. Refuses trained
    /// adapters that the model would scale differently, or leave out.
    fn fresh_adapters(&self, stored: &Stored, new: &[String]) -> Result<BTreeSet<&str>, String> {
        let own = || self.declared().lora.iter().flat_map(|adapter| [&adapter.down, &adapter.up]);
        let saved: Vec<_> = stored.places.keys().filter(|name| name.contains("lora_")).collect();
        if saved.is_empty() {
            return Ok(own().map(String::as_str).collect());
        }
        if own().any(|name| !matches_any(new, [name])) {
            stored.files.iter().try_for_each(|file| self.check_lora_scales(file))?;
        }
        // PEFT's files may hold adapters that the user means to leave out, so only those of a run are insisted on.
        let is_from_a_run = stored.files.iter().any(|file| file.metadata(LORA).is_some());
        match saved.into_iter().find(|name| is_from_a_run && !self.has(name) && !matches_any(new, [*name])) {
            Some(name) => Err(format!("it has LoRA adapters that the model lacks, such as {name:?}")),
            None => Ok(BTreeSet::new()),
        }
    }

    fn warnings_about_origin(&self, stored: &Stored, new: &[String]) -> Vec<String> {
        let head = self.declared().pretrained.iter().flat_map(|pretrained| &pretrained.head);
        let labels = stored.files.iter().find_map(|file| self.other_labels(file));
        let labels = labels.or_else(|| self.other_trained_labels()).filter(|_| !matches_any(new, head));
        let labels = labels.map(|difference| {
            format!("has a head with {difference}; give the model its labels, or train a fresh head with --new-weights")
        });
        let is_foreign = stored.files.iter().any(|file| self.is_from_another_model(file));
        let model = is_foreign.then(|| "was fine-tuned from another imported model".to_owned());
        model.into_iter().chain(labels).collect()
    }
}

fn check_shape(name: &str, found: &[i64], shape: &[i64], was_transposed: bool) -> Result<()> {
    let advice = match (found, shape) {
        _ if found == shape => return Ok(()),
        ([rows, columns], _) if shape == [*columns, *rows] && was_transposed => {
            "take it out of --transpose-weights"
        }
        ([rows, columns], _) if shape == [*columns, *rows] => {
            "it is transposed, so name it in --transpose-weights, along with any square matrices of its kind"
        }
        _ => AFRESH,
    };
    Err(Error::data(format!("{name:?} has the shape {found:?}, and the model {shape:?}; {advice}")))
}

/// Lists the first names and the last, which show the range of layers that is left over.
fn summarise(names: &[&String]) -> String {
    let quoted =
        |names: &[&String]| names.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ");
    match names.len() {
        ..=8 => quoted(names),
        len => format!("{} … {}", quoted(&names[..4]), quoted(&names[len - 3..])),
    }
}

impl Stored {
    fn open(path: &Path) -> Result<Self> {
        let is_index = path.as_os_str().as_encoded_bytes().ends_with(b".index.json");
        let paths = if is_index { shards(path)? } else { vec![path.to_owned()] };
        let files = paths.iter().map(|path| Reader::open(path)).collect::<Result<Vec<_>>>()?;
        let mut places = BTreeMap::new();
        for (at, file) in files.iter().enumerate() {
            for name in file.names() {
                places.entry(name.clone()).or_insert((at, name));
            }
        }
        Ok(Self { files, places })
    }

    fn convert_names(&mut self, weights: &Weights, renames: &[(String, String)]) -> Result<()> {
        for (from, to) in renames {
            if !self.places.keys().any(|name| name.contains(from)) {
                return Err(Error::settings(format!("no name in it holds {from:?}; check --rename-weights")));
            }
            let mut renamed = BTreeMap::new();
            for (name, place) in std::mem::take(&mut self.places) {
                let name = name.replacen(from, to, 1);
                if renamed.insert(name.clone(), place).is_some() {
                    return Err(Error::settings(format!(
                        "--rename-weights gives two of its tensors the name {name:?}; rename less"
                    )));
                }
            }
            self.places = renamed;
        }
        // DDP puts `module.` before the names, and torch.compile puts `_orig_mod.` before those of what it compiles.
        for name in self.places.keys().filter(|name| !weights.has(name)).cloned().collect::<Vec<_>>() {
            let plain = name.split('.').filter(|part| *part != "_orig_mod").collect::<Vec<_>>().join(".");
            let mut candidates = std::iter::successors(Some(&plain[..]), |name| name.strip_prefix("module."));
            if let Some(known) = candidates.find(|name| weights.has(name) && !self.places.contains_key(*name))
            {
                let place = self.places.remove(&name).expect("it is one of the names");
                self.places.insert(known.to_owned(), place);
            }
        }
        Ok(())
    }

    fn read(&mut self, name: &str) -> Result<Tensor> {
        let (file, name) = &self.places[name];
        self.files[*file].read(name)
    }

    /// Makes the error for a missing tensor. It names the unused one that fits and whose name ends most like it.
    fn missing(&self, weights: &Weights, name: &str, shape: &[i64]) -> Error {
        let fits = |(file, name): &(usize, String)| {
            self.files[*file].shape(name).is_some_and(|found| found == shape || found.iter().rev().eq(shape))
        };
        let common_end = |other: &str| -> usize {
            let parts = name.rsplit('.').zip(other.rsplit('.')).take_while(|(left, right)| left == right);
            parts.map(|(part, _)| part.len() + 1).sum::<usize>().saturating_sub(1)
        };
        let unused = self.places.iter().filter(|(other, place)| !weights.has(other) && fits(place));
        let Some(other) = unused.map(|(other, _)| other).rev().max_by_key(|other| common_end(other)) else {
            return Error::data(format!("{name:?} is missing; {AFRESH}"));
        };
        let [from, to] = [&other[..], name].map(|whole| &whole[..whole.len() - common_end(other)]);
        Error::data(format!(
            "{name:?} is missing, and {other:?} is unused; if they are the same, give --rename-weights \"{from}={to}\", \
             or {AFRESH}"
        ))
    }
}

/// Returns the files that the index of a sharded checkpoint names. They lie beside it.
fn shards(path: &Path) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index = fs::read(path).map_err(|cause| Error::file("read", path, cause))?;
    let Index { weight_map } = serde_json::from_slice(&index).map_err(|cause| {
        Error::data(format!("{path:?} is not the index of a sharded checkpoint ({cause}); give {INDEX}"))
    })?;
    let names: BTreeSet<_> = weight_map.into_values().collect();
    match names.iter().find(|shard| shard.contains('/')) {
        Some(shard) => Err(Error::data(format!(
            "{path:?} names {shard:?}, which is in another folder; put the shards beside it"
        ))),
        None => Ok(names.iter().map(|shard| path.with_file_name(shard)).collect()),
    }
}
