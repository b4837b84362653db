//! Stretches of long series as samples.

use std::hash::Hasher;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float32Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use epochflow_io::nesting::nest;
use epochflow_io::table::Table;
use tch::{Kind, Tensor};
use twox_hash::XxHash3_64;

use crate::data::source::Source;
use crate::device::Floats;
use crate::order::Key;
use crate::{Error, Result};

/// Cuts series of shape `[places, steps, values]` into samples that each hold a stretch of steps of all places.
///
/// A sample has a column `[places, length, values]` for each series, and a column `counted` with a
/// boolean for each step. Samples are cut as they are read, so overlap costs no memory.
#[derive(Clone)]
#[doc(alias = "sliding window")]
pub struct Sequences {
    series: Arc<Vec<Series>>,
    steps: usize,
    length: usize,
    fingerprint: u64,
}

struct Series {
    name: String,
    places: usize,
    width: usize,
    values: Floats,
}

/// The samples of some sequences, as a table.
struct SequenceTable {
    sequences: Sequences,
    /// The steps that each sample counts.
    counted: Vec<Range<usize>>,
    /// The first step of each sample.
    starts: Vec<usize>,
}

impl Sequences {
    /// The name of the column that says which steps of a sample count.
    pub const COUNTED: &str = "counted";

    /// Copies the series, which must have equally many steps. A sample has `length` steps, or all if there are fewer.
    pub fn new(series: &[(&str, &Tensor)], length: usize) -> Result<Self> {
        let mut copies = Vec::new();
        let mut hasher = XxHash3_64::new();
        let steps = series.first().and_then(|(_, first)| first.size().get(1).copied()).unwrap_or(0);
        for (name, tensor) in series {
            let (places, width) = match tensor.size()[..] {
                [places @ 1..=i64::MAX, own, width @ 1..=i64::MAX] if own == steps => {
                    (places as usize, width as usize)
                }
                ref shape => {
                    return Err(Error::user(format!(
                        "the series {name:?} has the shape {shape:?}; give [places, {steps}, values]"
                    )));
                }
            };
            let values = Floats::new(tensor.f_detach()?.f_to_kind(Kind::Float)?.copy())?;
            hasher.write(bytemuck::cast_slice(&values));
            copies.push(Series { name: (*name).to_owned(), places, width, values });
        }
        if length == 0 {
            return Err(Error::settings("a window has a length of 0; choose 1 or more"));
        }
        Ok(Self { series: Arc::new(copies), steps: steps as usize, length, fingerprint: hasher.finish() })
    }

    /// Returns samples that lie within `steps` and start `stride` apart, and a last one that ends with them.
    /// All steps are counted.
    pub fn for_training(&self, steps: Range<usize>, stride: usize) -> Result<Source> {
        self.check(&steps, stride)?;
        let length = self.length.min(steps.len());
        let starts: Vec<_> =
            (steps.start..steps.end - length).step_by(stride).chain([steps.end - length]).collect();
        Ok(self.cut(length, starts.iter().map(|start| *start..start + length).collect(), starts))
    }

    /// Returns samples that count each of `steps` exactly once, `stride` at a time. Their other steps come
    /// before those, from before `steps` too, so that a recurrent model has a history.
    pub fn for_scoring(&self, steps: Range<usize>, stride: usize) -> Result<Source> {
        self.check(&steps, stride)?;
        let length = self.length.min(steps.end);
        let counted: Vec<_> =
            steps.clone().step_by(stride).map(|first| first..steps.end.min(first + stride)).collect();
        let starts = counted.iter().map(|counted| counted.end.saturating_sub(length)).collect();
        Ok(self.cut(length, counted, starts))
    }

    fn check(&self, steps: &Range<usize>, stride: usize) -> Result<()> {
        if steps.is_empty() || steps.end > self.steps {
            return Err(Error::settings(format!(
                "there are no steps {steps:?} to cut; the series have {}",
                self.steps
            )));
        }
        if !(1..=self.length).contains(&stride) {
            return Err(Error::settings(format!(
                "the stride is {stride}; choose from 1 to the window's length, {}, so that no step is left out",
                self.length
            )));
        }
        Ok(())
    }

    fn cut(&self, length: usize, counted: Vec<Range<usize>>, starts: Vec<usize>) -> Source {
        Source::tables([SequenceTable { sequences: Self { length, ..self.clone() }, counted, starts }])
    }
}

impl Table for SequenceTable {
    fn name(&self) -> String {
        "the windows".to_owned()
    }

    fn schema(&self) -> SchemaRef {
        self.read(0..0, &[]).expect("the shapes were checked").schema()
    }

    fn rows(&self) -> u64 {
        self.starts.len() as u64
    }

    fn fingerprint(&self) -> u64 {
        let edges = self
            .counted
            .iter()
            .flat_map(|counted| [counted.start, counted.end])
            .chain([self.sequences.length]);
        edges.fold(Key::new(self.sequences.fingerprint), |key, edge| key.with(edge as u64)).bits()
    }

    fn read(&self, rows: Range<u64>, columns: &[&str]) -> Result<RecordBatch> {
        let rows = rows.start as usize..rows.end as usize;
        let Sequences { series, steps, length, .. } = &self.sequences;
        let mut arrays: Vec<(&str, ArrayRef)> = Vec::new();
        for Series { name, places, width, values } in
            series.iter().filter(|one| rows.is_empty() || columns.contains(&&one.name[..]))
        {
            let mut copied = Vec::with_capacity(rows.len() * places * length * width);
            for start in &self.starts[rows.clone()] {
                for place in 0..*places {
                    copied.extend_from_slice(&values[(place * steps + start) * width..][..length * width]);
                }
            }
            arrays.push((
                name,
                nest(
                    Arc::new(Float32Array::from(copied)),
                    &[*places, *length, *width].map(|len| len as i64),
                )?,
            ));
        }
        let counted = rows.flat_map(|row| {
            (self.starts[row]..).take(*length).map(move |step| Some(self.counted[row].contains(&step)))
        });
        arrays.push((
            Sequences::COUNTED,
            nest(Arc::new(counted.collect::<BooleanArray>()), &[*length as i64])?,
        ));
        Ok(RecordBatch::try_from_iter_with_nullable(
            arrays.into_iter().map(|(name, array)| (name, array, true)),
        )?)
    }

    fn row_bytes(&self) -> u64 {
        self.sequences
            .series
            .iter()
            .map(|one| 4 * one.places * self.sequences.length * one.width)
            .sum::<usize>() as u64
    }
}
