//! Packed sequences and batches by a token budget, against plain loops.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use epochflow::arrow::array::{ArrayRef, AsArray, ListArray, RecordBatch};
use epochflow::arrow::datatypes::Int32Type;
use epochflow::data::{Mixture, Packing, StoppingStrategy, TooLong};
use epochflow::operators::{Allreduce, Batch, Flow, ForwardBackward, Pack, Plan, ShuffleBuffer};
use epochflow::prelude::*;
use epochflow::timely::dataflow::operators::{Inspect, Probe};
use epochflow::{ErrorKind, Rng, Trainer};

use crate::processes::Scratch;
use crate::resume::run_on;
use crate::support::*;

/// Token `at` of document `number` is `DOCUMENT * (number + 1) + at`, so each tells where it is from.
pub const DOCUMENT: i64 = 1000;
const END: i64 = 0;
const START: i64 = 1;
const EPOCHS: u64 = 2;

/// Each target of a sequence, after its input.
type Sequence = Vec<(i64, i64)>;
type Batches = BTreeMap<(u64, u64), BTreeMap<u64, Sequence>>;

pub fn lists(rows: impl IntoIterator<Item = Vec<i64>>) -> ArrayRef {
    let rows = rows.into_iter().map(|row| Some(row.into_iter().map(|token| Some(token as i32))));
    Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(rows))
}

fn tokens(number: usize, length: usize) -> Vec<i64> {
    (0..length as i64).map(|at| DOCUMENT * (number as i64 + 1) + at).collect()
}

/// Documents of these lengths, numbered from `first`.
pub fn documents(first: usize, lengths: &[usize]) -> RecordBatch {
    table([("tokens", lists(lengths.iter().enumerate().map(|(at, &length)| tokens(first + at, length))))])
}

/// The sequences that a model was given, by epoch and step, and by id.
#[derive(Clone, Default)]
pub struct Seen(Arc<Mutex<Batches>>);

impl Seen {
    fn model(&self) -> impl Fn(&Vars) -> Result<Box<Closure>> + Send + Sync + use<> {
        let seen = self.clone();
        move |vars| {
            let seen = seen.clone();
            let weight = vars.parameter("weight", &[], Init::Constant(0.0));
            Ok(Box::new(move |batch: &MicroBatch| {
                let packed = batch.packed()?;
                let [inputs, labels] = [packed.input_ids, packed.labels]
                    .map(|tensor| Vec::<Vec<i64>>::try_from(tensor).unwrap());
                let mut seen = seen.0.lock().unwrap();
                for ((id, inputs), labels) in batch.ids().iter().zip(inputs).zip(labels) {
                    let sequence =
                        inputs.into_iter().zip(labels).filter(|(_, label)| *label != -100).collect();
                    assert!(
                        seen.entry((batch.epoch(), batch.step()))
                            .or_default()
                            .insert(*id, sequence)
                            .is_none()
                    );
                }
                Loss::global(&weight)
            }))
        }
    }

    pub fn train(&self, pipeline: Pipeline) -> Trainer {
        pipeline.train(self.model(), Sgd::new(0.1))
    }

    fn batches(&self) -> Batches {
        self.0.lock().unwrap().clone()
    }

    pub fn epoch(&self, epoch: u64) -> Vec<Sequence> {
        let mut all: Vec<_> = self
            .batches()
            .into_iter()
            .filter(|(time, _)| time.0 == epoch)
            .flat_map(|(_, batch)| batch.into_values())
            .collect();
        all.sort();
        all
    }
}

#[derive(Debug)]
struct Case {
    /// The lengths of each file's documents.
    files: Vec<Vec<usize>>,
    group_rows: usize,
    length: usize,
    best_fit: bool,
    too_long: TooLong,
    buffer: u64,
    budget: Option<u64>,
    sorts: bool,
    /// The first file is then a source of its own.
    mixture: Option<(Mixture, StoppingStrategy)>,
}

impl Case {
    fn draw(seed: u64) -> Self {
        let mut rng = Rng::keyed(&[seed]);
        let mut below = |bound: u64| rng.below(bound) as usize;
        let length = 3 + below(14);
        let mut file = || {
            let lengths =
                (0..below(12)).map(|_| [0, below(4), below(length as u64), length + below(40)][below(4)]);
            [1].into_iter().chain(lengths.collect::<Vec<_>>()).collect::<Vec<_>>()
        };
        let files = (0..2 + seed % 3).map(|_| file()).collect();
        let strategy = [StoppingStrategy::FirstExhausted, StoppingStrategy::AllExhausted][below(2)];
        Self {
            files,
            group_rows: 1 + below(6),
            length,
            best_fit: seed % 2 == 1,
            too_long: [TooLong::Split, TooLong::Split, TooLong::Truncate, TooLong::Drop][below(4)],
            buffer: [0, 1 + below(30) as u64, 1 << 20][seed as usize / 2 % 3],
            budget: (below(2) == 0).then(|| (length * (1 + below(6))) as u64),
            sorts: below(3) == 0,
            mixture: (seed % 5 >= 3)
                .then(|| (if seed % 5 == 3 { Mixture::by_tokens() } else { Mixture::by_rows() }, strategy)),
        }
    }

    fn write(&self, scratch: &Scratch) {
        let mut first = 0;
        for (at, lengths) in self.files.iter().enumerate() {
            let path = scratch.write(&format!("data/{}/{at}.parquet", at.min(1)), "");
            write_parquet(&path, &documents(first, lengths), self.group_rows);
            first += lengths.len();
        }
    }

    fn pipeline(&self, data: &Path) -> Pipeline {
        let source = self.mixture.clone().map_or(Source::from(data), |(mixture, strategy)| {
            let sources = mixture.source("first", data.join("0"), 1.0).source("rest", data.join("1"), 2.0);
            sources.weights_from_epoch(1, [2.0, 3.0]).stopping_strategy(strategy).into()
        });
        let packing = Packing::new("tokens", self.length as u64, END as u32)
            .start_token(START as u32)
            .too_long(self.too_long);
        let packing = if self.best_fit { packing.best_fit() } else { packing };
        let shuffled = Pipeline::read(source).pack(packing).shuffle_buffer(self.buffer);
        let shuffled = if self.sorts { shuffled.micro_batches_by_length("labels") } else { shuffled };
        match self.budget {
            Some(budget) => shuffled.batch_tokens("labels", budget),
            None => shuffled.batch(5),
        }
    }

    /// Each document's targets that the rule keeps.
    fn kept(&self) -> Vec<Sequence> {
        let document = |(number, &length): (usize, &usize)| {
            let own = tokens(number, length);
            let pairs = [START].into_iter().chain(own.clone()).zip(own.into_iter().chain([END]));
            let most = match self.too_long {
                TooLong::Truncate => self.length,
                TooLong::Drop if length >= self.length => 0,
                _ => usize::MAX,
            };
            pairs.take(most).collect()
        };
        self.files.concat().iter().enumerate().map(document).collect()
    }

    /// The sequences of a plain loop over all documents in their order.
    fn plain_sequences(&self) -> Vec<Sequence> {
        let kept = self.kept();
        let mut sequences: Vec<_> = kept.concat().chunks(self.length).map(<[_]>::to_vec).collect();
        if self.best_fit {
            let mut pieces: Vec<_> =
                kept.iter().flat_map(|document| document.chunks(self.length)).enumerate().collect();
            pieces.sort_by_key(|(_, piece)| std::cmp::Reverse(piece.len()));
            let mut bins = Vec::<BTreeMap<usize, &[(i64, i64)]>>::new();
            for (at, piece) in pieces {
                let room = |bin: &&mut BTreeMap<_, &[_]>| {
                    self.length - bin.values().map(|piece| piece.len()).sum::<usize>()
                };
                match bins.iter_mut().filter(|bin| room(bin) >= piece.len()).min_by_key(room) {
                    Some(bin) => drop(bin.insert(at, piece)),
                    None => bins.push([(at, piece)].into()),
                }
            }
            sequences = bins.into_iter().map(|bin| bin.into_values().flatten().copied().collect()).collect();
        }
        sequences.sort();
        sequences
    }

    fn check_epoch(&self, sequences: &[Sequence]) {
        let count = |pairs: Sequence| {
            let mut counts = BTreeMap::<_, usize>::new();
            pairs.into_iter().for_each(|pair| *counts.entry(pair).or_default() += 1);
            counts
        };
        let [found, expected] = [count(sequences.concat()), count(self.kept().concat())];
        assert!(sequences.iter().all(|sequence| (1..=self.length).contains(&sequence.len())));
        assert!(
            self.best_fit || sequences.iter().filter(|sequence| sequence.len() < self.length).count() <= 1
        );
        match self.mixture {
            None => assert_eq!(found, expected),
            Some((_, StoppingStrategy::FirstExhausted)) => {
                assert!(found.iter().all(|(pair, count)| *count <= expected[pair]))
            }
            Some(_) => assert!(
                found.keys().eq(expected.keys())
                    && found.iter().all(|(pair, count)| *count >= expected[pair])
            ),
        }
        if self.mixture.is_none() && (self.buffer == 1 << 20 || (self.buffer == 0 && !self.best_fit)) {
            assert_eq!(sequences, self.plain_sequences());
        }
        if self.best_fit {
            let is_cut = |document: &&Sequence| {
                !sequences
                    .iter()
                    .any(|sequence| sequence.windows(document.len()).any(|part| part == *document))
            };
            let kept = self.kept();
            let drawn = kept.iter().filter(|document| {
                (1..=self.length).contains(&document.len()) && found.contains_key(&document[0])
            });
            assert_eq!(drawn.filter(is_cut).count(), 0);
        }
    }

    /// Each batch must have the rows that a plain loop takes from the epoch's order.
    fn check_budget(&self, batches: &Batches, log: &[[u64; 4]]) {
        let Some(budget) = self.budget.filter(|_| !self.sorts) else { return };
        let mut step = 0;
        let mut tokens = 0;
        for &[epoch, logged_step, position, id] in log {
            let length = batches[&(epoch, logged_step)][&id].len() as u64;
            if tokens > 0 && (position == 0 || tokens + length > budget) {
                step += 1;
                tokens = 0;
            }
            tokens += length;
            assert_eq!(logged_step, step);
        }
    }
}

#[test]
fn every_token_is_a_target_once_and_all_is_the_same_on_any_workers_and_after_any_resume() {
    for seed in 0..30 {
        let case = Case::draw(seed);
        println!("seed {seed}: {case:?}");
        let scratch = Scratch::new();
        case.write(&scratch);
        let trainer = |seen: &Seen| seen.train(case.pipeline(&scratch.path("data"))).epochs(EPOCHS);
        let alone = Seen::default();
        let report = run(trainer(&alone).out(scratch.path("alone")).log_samples(), 1).unwrap();
        for epoch in &report.epochs {
            let sequences = alone.epoch(epoch.epoch);
            case.check_epoch(&sequences);
            let tokens = epoch.token_audit.as_ref().unwrap();
            assert_eq!([epoch.tokens, tokens.trained()], [sequences.concat().len() as u64; 2]);
            let all = case.files.concat().iter().map(|length| *length as u64 + 1).sum::<u64>();
            assert!(case.mixture.is_some() || tokens.planned == all);
        }
        case.check_budget(&alone.batches(), &scratch.samples("alone"));
        for workers in 2..=5 {
            let seen = Seen::default();
            if workers == 4 {
                run_on(0, || trainer(&seen))
            } else {
                run(trainer(&seen), workers).unwrap()
            };
            assert_eq!(seen.batches(), alone.batches(), "on {workers} workers");
        }
        let resumed = Seen::default();
        for stop in 1..=report.steps + 1 {
            run_on(stop, || trainer(&resumed).out(scratch.path("resumed")).resume().max_steps(stop));
        }
        assert_eq!(resumed.batches(), alone.batches());
        let audits = |run: &str| {
            scratch
                .lines(&format!("{run}/epochs.jsonl"))
                .iter()
                .map(|line| line["audit"].clone())
                .collect::<Vec<_>>()
        };
        assert_eq!(audits("resumed"), audits("alone"));
    }
}

fn small() -> Pipeline {
    Pipeline::read(Source::batches([documents(0, &[3, 0, 9, 2])])).pack(Packing::new("tokens", 4, 0))
}

#[test]
fn a_stage_that_loses_or_changes_one_token_fails_the_audit() {
    let planted = |change: fn(&mut Vec<i64>)| {
        small().map(move |samples| {
            let rows = samples.column("labels")?.as_list::<i32>().iter().flatten().map(|row| {
                let mut row: Vec<_> =
                    row.as_primitive::<Int32Type>().values().iter().map(|&token| i64::from(token)).collect();
                if row.contains(&3005) {
                    change(&mut row);
                }
                row
            });
            samples.records_with("labels", lists(rows))
        })
    };
    let ignoring = |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(0.0));
        Ok(move |_: &MicroBatch| Loss::global(&weight))
    };
    let lose = |row: &mut Vec<i64>| row.retain(|&token| token != 3005);
    for (trainer, message) in [
        (planted(lose).train(ignoring, Sgd::new(0.1)), "rows 0 to 3 lost 1 token"),
        (planted(|row| row.push(7)).train(ignoring, Sgd::new(0.1)), "gained 1 token"),
        (Seen::default().train(planted(|row| row.swap(0, 1))), "were changed or moved"),
        (Seen::default().train(planted(lose)), "has 3 tokens, and 4 were packed"),
    ] {
        let error = run(trainer, 2).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Audit);
        assert_says(error, &["the audit of epoch 0 failed", message]);
    }
    let filtered = small().filter(|samples| Ok((0..samples.len()).map(|row| Some(row > 0)).collect()));
    let tokens = run(Seen::default().train(filtered), 1).unwrap().epochs[0].token_audit.clone().unwrap();
    assert_eq!([tokens.planned, tokens.dropped], [18, 4]);
}

#[test]
fn a_sequence_has_positions_documents_and_a_mask() {
    let records = documents(0, &[2, 0, 3]);
    let flags = lists([vec![0, 1], vec![], vec![1, 0, 1]]);
    let source = Source::batches([table([("tokens", records["tokens"].clone()), ("counts", flags)])]);
    let (samples, _) =
        collect(Pipeline::read(source).pack(Packing::new("tokens", 5, 9).loss_mask("counts")), 2).unwrap();
    let packed = samples.packed().unwrap();
    let rows = |tensor: &Tensor| Vec::<Vec<i64>>::try_from(tensor).unwrap();
    assert_eq!(rows(&packed.input_ids), [[9, 1000, 1001, 9, 9], [3000, 3001, 3002, 0, 0]]);
    assert_eq!(rows(&packed.labels), [[-100, 1001, 9, 9, 3000], [-100, 3002, 9, -100, -100]]);
    assert_eq!(rows(&packed.position_ids), [[0, 1, 2, 0, 0], [0, 1, 2, 0, 0]]);
    assert_eq!(rows(&packed.document_ids), [[0, 0, 0, 1, 2], [0, 0, 0, -1, -1]]);
    assert_eq!(packed.loss_mask, packed.labels.ne(-100));
}

#[test]
fn micro_batches_by_length_compute_less_padding_for_the_same_update() {
    let lengths: Vec<_> = (0..96).map(|row| 1 + Rng::keyed(&[row]).below(8).pow(2) as usize).collect();
    let train = |sorts: bool, workers| {
        let places = Arc::new(Mutex::new(0));
        let counter = places.clone();
        let model = move |vars: &Vars| {
            let weight = vars.parameter("weight", &[], Init::Constant(0.3));
            let counter = counter.clone();
            Ok(move |batch: &MicroBatch| {
                let ([tokens], mask) = batch.padded(["tokens"])?;
                *counter.lock().unwrap() += mask.numel();
                Loss::weighted_mean(&((tokens * 1.0).sin() - &weight).square(), &(mask * 1.0))
            })
        };
        let data = Pipeline::read(Source::batches([documents(0, &lengths)])).batch(32);
        let data = if sorts { data.micro_batches_by_length("tokens") } else { data };
        let report = run(data.train(model, Sgd::new(0.1)).micro_batches(4), workers).unwrap();
        let padding = *places.lock().unwrap() - lengths.iter().sum::<usize>();
        (report.weights.tensors().unwrap()["weight"].double_value(&[]), padding)
    };
    let (plain, sorted) = (train(false, 1), train(true, 1));
    assert!((plain.0 - sorted.0).abs() < 1e-6 && 3 * sorted.1 < plain.1, "{plain:?} {sorted:?}");
    assert_eq!(train(true, 3), sorted);
}

#[test]
fn pack_can_be_wired_by_hand_and_refuses_what_it_cannot_do() {
    let plan = Plan::new(Source::batches([documents(0, &[3, 0, 9, 2])]))
        .unwrap()
        .packing(Packing::new("tokens", 4, 0));
    let by_hand = move |worker: &mut epochflow::timely::worker::Worker| {
        let probe = worker.dataflow::<u64, _, _>(|scope| {
            let outputs = Flow::build(scope, &plan, |flow| {
                let batches = flow.partition().pack(flow).shuffle_buffer(flow).batch(flow);
                batches.forward_backward(flow, Seen::default().model()).allreduce(flow, Sgd::new(0.1))
            });
            outputs.epochs.inspect(|epoch| assert_eq!([epoch.rows, epoch.tokens], [5, 18])).probe().0
        });
        worker.step_or_park_while(None, || !probe.done());
        Ok(())
    };
    in_time(move || Cluster::workers(2).execute(by_hand)).unwrap();

    let read = || Pipeline::read(Source::batches([documents(0, &[3, 9])]));
    let packing = |length| Packing::new("tokens", length, 0);
    for (pipeline, parts) in [
        (read().shuffle_buffer(9).pack(packing(4)), &["pack before the shuffle"][..]),
        (read().pack(packing(0)), &["a length of 0"]),
        (
            read().pack(packing(4).too_long(TooLong::Error)),
            &["row 1", "10 tokens with its end, and the limit is 4"],
        ),
        (counting(4).pack(Packing::new("value", 4, 0)), &["\"value\" holds Int64, not lists or text"]),
        (read(), &["lack the column \"documents\"", "call pack"]),
    ] {
        assert_says(run(Seen::default().train(pipeline), 2).unwrap_err(), parts);
    }
    let scratch = Scratch::new();
    let saving = |length| {
        Seen::default().train(read().pack(packing(length)).batch(1)).out(scratch.path("run")).resume()
    };
    run(saving(4).max_steps(1), 1).unwrap();
    assert_says(run(saving(5), 1).unwrap_err(), &["cannot resume: packing was", "\"length\":4"]);
}
