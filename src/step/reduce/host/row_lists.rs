//! A message with lists of rows of tables: their gradients, or their new weights.

use std::io;

use super::bf16::{self, Packed};
use crate::cluster::{Message, MessageWriter, Tag};
use crate::nn::RowsRef;
use crate::{Result, WireFormat};

/// Each list's table, first micro-batch, rows and values. The message has the ids of all lists, and then their values.
type Metadata = Vec<[usize; 4]>;

pub(super) fn send<'a>(
    writer: &mut MessageWriter,
    tag: Tag,
    lists: impl Iterator<Item = (usize, usize, RowsRef<'a>)>,
    wire: WireFormat,
) -> io::Result<()> {
    let mut metadata = Metadata::new();
    let mut slices = Vec::new();
    let mut values = Vec::new();
    for (table, first, rows) in lists {
        metadata.push([table, first, rows.ids.len(), rows.values.len()]);
        slices.push(bytemuck::cast_slice(rows.ids));
        values.push(rows.values);
    }
    let mut packed = Packed::default();
    if wire == WireFormat::Bf16 {
        values.drain(..).for_each(|values| packed.extend(values));
    }
    let packed = packed.into_floats();
    slices.extend(values.into_iter().chain([&packed[..]]));
    writer.send(tag, &metadata, &slices)
}

pub(super) struct RowLists {
    metadata: Metadata,
    message: Message,
    /// The number of ids in all lists.
    ids: usize,
    /// The values, if the message has them in bfloat16.
    widened: Option<Vec<f32>>,
}

impl RowLists {
    pub(super) fn new(message: Message, wire: WireFormat) -> Result<Self> {
        let metadata: Metadata = message.metadata()?;
        let ids = metadata.iter().map(|[_, _, rows, _]| rows).sum();
        let widened = (wire == WireFormat::Bf16).then(|| {
            let values = bf16::unpacked(&message.floats()[ids..]);
            let mut widened = vec![0.0; values.len()];
            bf16::widen_into(&mut widened, values);
            widened
        });
        Ok(Self { metadata, message, ids, widened })
    }

    /// Returns each list with its table and its first micro-batch.
    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, usize, RowsRef<'_>)> {
        let (mut ids, values) = self.message.floats().split_at(self.ids);
        let mut values = self.widened.as_deref().unwrap_or(values);
        self.metadata.iter().map(move |&[table, first, rows, len]| {
            let [ids, values] = [ids.split_off(..rows), values.split_off(..len)]
                .map(|part| part.expect("the metadata counts the floats"));
            (table, first, RowsRef { ids: bytemuck::cast_slice(ids), values })
        })
    }
}
