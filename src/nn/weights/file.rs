//! Saves weights, under the names and shapes that PyTorch's `state_dict` has, and loads what a run has saved.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{Cursor, Read, Seek};
use std::path::Path;

use bytes::Bytes;
use tch::Kind;

use super::handle::Weights;
use super::piece::Piece;
use super::safetensors::{Entry, Reader, to_safetensors};
use crate::device::{Floats, bytes_of};
use crate::nn::vars::{Alias, LoraNames};
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

impl Weights {
    /// Writes a safetensors file, whole or not at all. Equal weights give equal bytes.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_finished()?;
        write(path.as_ref(), &self.encode()?)
    }

    /// Writes the `model.safetensors` that Hugging Face's `from_pretrained` loads. [LoRA](crate::nn::Exported::lora)
    /// is merged into the weights that it adapts, and a tied tensor stands once, under its first name.
    #[doc(alias = "merge_and_unload")]
    pub fn save_merged(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_finished()?;
        write(path.as_ref(), &self.encode_merged()?)
    }

    pub(crate) fn pretrained_files(&self) -> Option<&[(OsString, Bytes)]> {
        Some(&self.0.declared.pretrained.as_ref()?.files)
    }

    /// Returns the pieces of the file that [`save_merged`](Self::save_merged) writes. No step may be under way.
    pub(crate) fn encode_merged(&self) -> Result<Vec<Piece>> {
        let mut entries = self.entries(|_| false)?;
        let mut take = |name: &str| entries.remove(name).expect("the layer has declared it").to_tensor();
        let mut merged = Vec::new();
        for LoraNames { weight, down, up, scale, is_transposed } in &self.0.declared.lora {
            let change = take(up)?.f_mm(&take(down)?)?.f_mul_scalar_(*scale)?;
            let sum = take(weight)?.f_add_(&if *is_transposed { change.f_tr()? } else { change })?;
            let pieces = vec![bytes_of(&sum)?.into()];
            merged.push((weight.clone(), Entry { kind: Kind::Float, shape: sum.size(), pieces }));
        }
        entries.extend(merged);
        let metadata = [("format".to_owned(), "pt".to_owned())].into();
        to_safetensors(entries, Some(metadata))
    }

    /// Returns the weights as the pieces of a safetensors file. No step may be under way.
    pub(crate) fn encode(&self) -> Result<Vec<Piece>> {
        self.encode_with(BTreeMap::new())
    }

    /// Like [`encode`](Self::encode), but with other floats for some parameters, each in pieces.
    pub(crate) fn encode_with(&self, replaced: BTreeMap<String, Vec<Piece>>) -> Result<Vec<Piece>> {
        to_safetensors(self.entries_with(replaced)?, self.metadata()?)
    }

    /// Like [`encode_with`](Self::encode_with), but in one piece and without any sharded table.
    pub(crate) fn encode_replicated(&self, replaced: BTreeMap<String, Vec<Piece>>) -> Result<Bytes> {
        let mut entries = self.entries_with(replaced)?;
        entries.retain(|_, entry| !matches!(entry.pieces.first(), Some(Piece::Table(..))));
        Piece::concat(&to_safetensors(entries, self.metadata()?)?)
    }

    fn entries_with(&self, mut replaced: BTreeMap<String, Vec<Piece>>) -> Result<BTreeMap<String, Entry>> {
        for Alias { name, original, .. } in &self.0.declared.aliases {
            replaced.extend(replaced.get(original).map(|pieces| (name.clone(), pieces.clone())));
        }
        let mut entries = self.entries(|alias| alias.is_saved)?;
        for (name, pieces) in replaced {
            entries.entry(name).and_modify(|entry| entry.pieces = pieces);
        }
        Ok(entries)
    }

    /// Loads a file that holds exactly the model's tensors. `refuse` makes the error for one that does not fit.
    /// Returns any warning about the file.
    ///
    /// The rows of a sharded table go to the processes that hold them.
    pub(crate) fn load_whole(&self, file: &File, refuse: impl Fn(String) -> Error) -> Result<Option<String>> {
        self.load_exactly(Reader::new(file)?, self.shapes(), refuse)
    }

    /// Loads what [`encode_replicated`](Self::encode_replicated) has made.
    pub(crate) fn load_replicated(&self, bytes: &[u8]) -> Result<()> {
        self.sharded_tables().inspect(|tables| tables.forget_rows());
        let replicated = self.shapes().filter(|(name, _)| self.sharded_index(name).is_none());
        self.load_exactly(Reader::new(Cursor::new(bytes))?, replicated, Error::data).map(drop)
    }

    /// Loads the model that a run has saved. Returns any warning about it.
    pub(crate) fn load_trained(&self, path: &Path) -> Result<Option<String>> {
        let refuse = |problem| {
            Error::settings(format!("{problem}; give the flags and columns that it was trained with"))
        };
        let loaded = self.load_exactly(Reader::open(path)?, self.shapes(), refuse);
        loaded
            .and_then(|warning| self.check_finite().map(|()| warning))
            .map_err(|error| error.within(format!("{path:?}")))
    }

    fn load_exactly<'a>(
        &self,
        mut file: Reader<impl Read + Seek>,
        wanted: impl Iterator<Item = (&'a str, &'a [i64])>,
        refuse: impl Fn(String) -> Error,
    ) -> Result<Option<String>> {
        let warning = self.check_origin(&file).map_err(&refuse)?;
        for (name, shape) in wanted {
            match self.names_of(name).find_map(|name| Some((name, file.shape(name)?))) {
                Some((stored, found)) if found == shape => match self.sharded_index(name) {
                    Some(table) => self.scatter_table(table, &mut file, stored)?,
                    None => self.set(name, &file.read(stored)?)?,
                },
                Some((_, found)) => {
                    return Err(refuse(format!("{name:?} has the shape {found:?}, and the model {shape:?}")));
                }
                None => return Err(refuse(format!("{name:?} is missing"))),
            }
        }
        if let Some(name) = file.names().into_iter().filter(|name| !self.has(name)).min() {
            return Err(refuse(format!("{name:?} is not part of the model")));
        }
        Ok(warning)
    }

    /// Sends each holder its rows of a sharded table, a few at a time. The tensor `stored` must have the table's shape.
    pub(super) fn scatter_table(
        &self,
        table: usize,
        file: &mut Reader<impl Read + Seek>,
        stored: &str,
    ) -> Result<()> {
        let tables = self.sharded_tables().expect("the table is sharded");
        tables.slices(table, None).try_for_each(|slice| {
            let floats = Floats::new(file.read_part(stored, Some(slice.floats.clone()))?)?;
            tables.write(slice, floats.to_vec())
        })
    }
}

fn write(path: &Path, pieces: &[Piece]) -> Result<()> {
    whole_file::write_with(path, Synced::Now, |file| Piece::write_all(pieces, file))
}
