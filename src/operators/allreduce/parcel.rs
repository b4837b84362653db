//! The container for gradients and weights: a small header and runs of floats.
//!
//! Between threads the floats stay where they are. Between processes they are copied once, into
//! Timely's send buffer, and are read in place in its receive buffer.
//!
//! On the wire a parcel is the length of its preamble, the preamble in bincode (the header and the
//! lengths of the runs), and the runs. Each of these is padded to 8 bytes.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use timely::bytes::arc::Bytes;
use timely::communication::Push;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::DistributorPact;
use timely::dataflow::channels::pushers::exchange::Distributor;
use timely::dataflow::channels::{ContainerBytes, Message, Stamp};
use timely::dataflow::operators::Operator;
use timely::{Accountable, Container};

use crate::nn::{Part, RowsRef, Weights};
use crate::operators::Time;
use crate::operators::stash::Stash;

pub(super) struct Parcel<H> {
    /// The receiving worker. It does not cross the wire.
    pub(super) to: usize,
    pub(super) header: H,
    pub(super) runs: Vec<FloatRun>,
}

pub(super) enum FloatRun {
    Values(Arc<Part>, Range<usize>),
    /// Those of a table's rows, whose values are the next run.
    Ids(Arc<Part>, Range<usize>),
    Shard(Weights, usize),
    Received(Bytes),
}

impl FloatRun {
    /// The floats of anything but a shard, which only [`ContainerBytes::into_bytes`] reads.
    pub(super) fn floats(&self) -> &[f32] {
        match self {
            Self::Values(part, range) => &part.floats()[range.clone()],
            Self::Ids(part, range) => bytemuck::cast_slice(&part.ids()[range.clone()]),
            Self::Received(bytes) if bytes.is_empty() => &[],
            Self::Received(bytes) => bytemuck::cast_slice(bytes),
            Self::Shard(..) => unreachable!("shards go only to other processes"),
        }
    }

    /// The two runs of some of a table's rows, by their places in `part`.
    pub(super) fn of_rows(part: &Arc<Part>, places: Range<usize>) -> [Self; 2] {
        let width = part.floats().len().checked_div(part.ids().len()).unwrap_or(0);
        [
            Self::Ids(part.clone(), places.clone()),
            Self::Values(part.clone(), places.start * width..places.end * width),
        ]
    }

    pub(super) fn rows<'a>(ids: &'a Self, values: &'a Self) -> RowsRef<'a> {
        RowsRef { ids: bytemuck::cast_slice(ids.floats()), values: values.floats() }
    }

    fn read<R>(&self, reader: impl FnOnce(&[u8]) -> R) -> R {
        match self {
            Self::Shard(weights, shard) => {
                weights.flat().read(*shard, |floats| reader(bytemuck::cast_slice(floats)))
            }
            other => reader(bytemuck::cast_slice(other.floats())),
        }
    }
}

pub(super) struct Parcels<H>(pub(super) Vec<Parcel<H>>);

impl<H> Parcel<H> {
    /// One with no floats.
    pub(super) fn note(to: usize, header: H) -> Self {
        Self { to, header, runs: Vec::new() }
    }
}

impl<H> Default for Parcels<H> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<H> Accountable for Parcels<H> {
    fn record_count(&self) -> i64 {
        self.0.len() as i64
    }
}

impl<H: Serialize> Parcel<H> {
    fn preamble(&self) -> (&H, Vec<usize>) {
        (&self.header, self.runs.iter().map(|run| run.read(<[u8]>::len)).collect())
    }
}

fn padded(len: usize) -> usize {
    len.next_multiple_of(8)
}

impl<H: Serialize + DeserializeOwned> ContainerBytes for Parcels<H> {
    fn from_bytes(mut bytes: Bytes) -> Self {
        let mut parcels = Vec::new();
        while !bytes.is_empty() {
            let mut take = |len: usize| bytes.extract_to(padded(len)).extract_to(len);
            let len = u64::from_le_bytes(take(8)[..].try_into().expect("8 bytes were taken"));
            let (header, lengths): (H, Vec<usize>) =
                bincode::deserialize(&take(len as usize)).expect("peers speak our protocol");
            let runs = lengths.into_iter().map(|len| FloatRun::Received(take(len))).collect();
            parcels.push(Parcel { to: 0, header, runs });
        }
        Self(parcels)
    }

    fn length_in_bytes(&self) -> usize {
        let length = |parcel: &Parcel<H>| {
            let preamble = parcel.preamble();
            let len = bincode::serialized_size(&preamble).expect("headers are plain values");
            8 + padded(len as usize) + preamble.1.into_iter().map(padded).sum::<usize>()
        };
        self.0.iter().map(length).sum()
    }

    fn into_bytes<W: Write>(&self, writer: &mut W) {
        let mut put = |bytes: &[u8]| {
            let padding = &[0; 8][..padded(bytes.len()) - bytes.len()];
            writer.write_all(bytes).and(writer.write_all(padding)).expect("Timely made room");
        };
        for parcel in &self.0 {
            let preamble = bincode::serialize(&parcel.preamble()).expect("headers are plain values");
            put(&(preamble.len() as u64).to_le_bytes());
            put(&preamble);
            parcel.runs.iter().for_each(|run| run.read(&mut put));
        }
    }
}

/// Sends each parcel to its worker at once, as a message of its own.
struct Post;

impl Post {
    fn pact() -> DistributorPact<fn(usize) -> Self> {
        DistributorPact(|_| Self)
    }
}

impl<H> Distributor<Parcels<H>> for Post {
    fn partition<T: Clone, P: Push<Message<T, Parcels<H>>>>(
        &mut self,
        parcels: &mut Parcels<H>,
        stamp: &Stamp<T>,
        pushers: &mut [P],
    ) {
        for parcel in parcels.0.drain(..) {
            let pusher = &mut pushers[parcel.to];
            Message::push_at(&mut Parcels(vec![parcel]), stamp.clone(), pusher);
        }
    }

    fn flush<T: Clone, P: Push<Message<T, Parcels<H>>>>(&mut self, _: &Stamp<T>, _: &mut [P]) {}
}

/// Exchanges parcels, and hands each timestamp's to `logic` once there are `expected` of them.
pub(super) fn collect<'scope, H, C: Container>(
    parcels: Stream<'scope, Time, Parcels<H>>,
    name: &str,
    expected: usize,
    mut logic: impl FnMut(Vec<Parcel<H>>) -> C + 'static,
) -> Stream<'scope, Time, C>
where
    H: Serialize + DeserializeOwned + Send + 'static,
{
    parcels.unary::<CapacityContainerBuilder<C>, _, _, _>(Post::pact(), name, |_, _| {
        let mut stash = Stash::<Vec<Parcel<H>>>::new();
        move |input, output| {
            input.for_each(|message, parcels| stash.at(&message).append(&mut parcels.0));
            while let Some((time, parcels)) = stash.pop_if(|_, parcels| parcels.len() == expected) {
                output.session(&time).give_container(&mut logic(parcels));
            }
        }
    })
}
