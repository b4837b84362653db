//! Reduce-scatter, update and all-gather on the CPU.
//!
//! The flat buffer is cut into pieces, which the workers own in turn. So whichever layer's gradient
//! is ready, it is spread over all connections.
//!
//! 1. During the backward pass, each worker posts each gradient on its process's board. A piece that
//!    all of them have posted leaves for its owner, if that is in another process.
//! 2. When every backward pass is over, a worker sums and updates each of its pieces in its process's
//!    one copy of the weights, and sends the piece to each other process, where it lands in the weights.
//! 3. The step is over in a process when its workers have met and all other pieces have landed.

mod board;
mod piece;
mod squares;
mod strips;
mod tables;
mod tree;

use std::sync::{Arc, Mutex, OnceLock};

use self::board::Board;
use self::piece::Piece;
use self::squares::Squares;
use self::tables::Tables;
use self::tree::{Part, Subtrees};
use super::state::{Held, Initial};
use super::{Reducer, Rule};
use crate::Result;
use crate::cluster::{Group, Subject, Tag};
use crate::device::{Floats, for_each_in_parallel};
use crate::nn::{Gradient, Weights};
use crate::operators::Flow;
use crate::panics::catch;

pub(super) struct HostReducer {
    group: Arc<Group>,
    weights: Weights,
    board: Arc<Board>,
    /// Last first, as the backward pass sends them.
    pieces: Vec<Piece>,
    tables: Tables,
    /// Counts the steps, repeated ones included.
    turn: u64,
    micro_batches: usize,
    /// For each parameter, until all of this worker's micro-batches have given it.
    subtrees: Vec<Subtrees>,
    /// By rank. This process may sum the subtrees that have the same.
    roots: Arc<[usize]>,
    /// For each parameter, whether this step has changed it.
    updated: Vec<bool>,
}

impl HostReducer {
    pub(super) fn new(flow: &Flow, group: &Arc<Group>, weights: &Weights, initial: &Initial) -> Result<Self> {
        let board = flow
            .process
            .share(&flow.topic("board"), || Ok(Arc::new(Board::new(weights, group.topology.workers))))?;
        group.land_weights_in(weights.flat());
        let own = (group.worker..weights.flat().pieces()).step_by(group.size()).rev();
        Ok(Self {
            group: group.clone(),
            weights: weights.clone(),
            pieces: own
                .map(|index| Piece::new(index, &board.segments[index], initial))
                .collect::<Result<_>>()?,
            board,
            tables: Tables::new(weights, group.worker, initial)?,
            turn: 0,
            micro_batches: 0,
            subtrees: weights.parameters().iter().map(|_| Subtrees::default()).collect(),
            roots: Arc::default(),
            updated: vec![false; weights.parameters().len()],
        })
    }

    fn tag(&self, subject: Subject, index: usize) -> Tag {
        self.group.tag(subject, self.turn, index)
    }

    /// The process of a piece's owner, if that is not this one.
    fn elsewhere(&self, piece: usize) -> Option<usize> {
        Some(self.group.process_of(piece % self.group.size()))
            .filter(|&process| process != self.group.topology.process)
    }

    /// This worker's counterpart in `process`.
    fn counterpart(&self, process: usize) -> usize {
        process * self.group.topology.workers + self.group.worker % self.group.topology.workers
    }

    fn post(&mut self, parameter: usize) {
        for piece in self.board.post(parameter, self.subtrees[parameter].take()) {
            if let Some(process) = self.elsewhere(piece)
                && let Some(letter) =
                    self.board.letter(piece, self.tag(Subject::Gradient, piece), self.roots.clone())
            {
                self.group.send(process, letter);
            }
        }
    }

    fn has_changed(&self, piece: usize) -> bool {
        self.board.segments[piece].iter().any(|segment| self.updated[segment.parameter])
    }

    fn tables_have_changed(&self) -> bool {
        self.tables.parameters().any(|table| self.updated[table])
    }

    /// Runs `work` on each own piece as its gradients arrive, with as many at once as there are threads.
    fn each_piece(&self, pieces: &mut [Piece], work: impl Fn(&mut Piece) -> Result<()> + Sync) -> Result<()> {
        let (at_once, failure) = (
            if self.group.topology.processes == 1 { usize::MAX } else { tch::get_num_threads() as usize },
            OnceLock::new(),
        );
        for pieces in pieces.chunks_mut(at_once) {
            for piece in &mut *pieces {
                for sender in piece.senders.drain(..) {
                    let letter = self.group.receive(sender, self.tag(Subject::Gradient, piece.index))?;
                    piece.letters.push((letter.note()?, letter));
                }
            }
            for_each_in_parallel(pieces.iter_mut().collect(), |piece| {
                drop(catch(|| work(piece)).map_err(|error| failure.set(error)))
            });
        }
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn with_pieces<R>(&mut self, work: impl FnOnce(&Self, &mut [Piece]) -> R) -> R {
        let mut pieces = std::mem::take(&mut self.pieces);
        let result = work(self, &mut pieces);
        self.pieces = pieces;
        result
    }
}

impl Reducer for HostReducer {
    fn begin(&mut self, holders: &[usize]) -> Result<()> {
        let here = holders.iter().map(|&holder| self.group.process_of(holder) == self.group.topology.process);
        self.roots = tree::roots(&here.collect::<Vec<_>>()).into();
        self.micro_batches = holders.iter().filter(|&&holder| holder == self.group.worker).count();
        if self.micro_batches == 0 {
            (0..self.subtrees.len()).for_each(|parameter| self.post(parameter));
        }
        Ok(())
    }

    fn add(&mut self, micro_batch: usize, parameter: usize, gradient: Option<Gradient>) -> Result<()> {
        let part = gradient.map(|gradient| match gradient {
            Gradient::Dense(tensor) => Floats::new(tensor).map(Part::Dense),
            Gradient::Rows(rows) => Ok(Part::Table(rows)),
            Gradient::Uses(_) => unreachable!("the tables are on the host"),
        });
        self.subtrees[parameter].add(micro_batch, part.transpose()?);
        if self.subtrees[parameter].micro_batches() == self.micro_batches {
            self.post(parameter);
        }
        Ok(())
    }

    fn gather(&mut self, used: &[&[bool]]) -> Result<()> {
        let by_process: Vec<_> = used.chunks(self.group.topology.workers).collect();
        let has = |process: usize, parameter: usize| by_process[process].iter().any(|used| used[parameter]);
        for piece in &mut self.pieces {
            let segments = &self.board.segments[piece.index];
            piece.senders.extend(
                self.group
                    .other_processes()
                    .filter(|&process| segments.iter().any(|segment| has(process, segment.parameter))),
            );
        }
        let tables: Vec<_> = self.tables.parameters().collect();
        let has_tables = |process: &usize| tables.iter().any(|&table| has(*process, table));
        for process in self.group.other_processes().filter(|_| has_tables(&self.group.topology.process)) {
            let (owner, roots) = (self.counterpart(process), self.roots.clone());
            self.group.send(
                process,
                self.tables.gradient_letter(
                    &self.board.posted(),
                    owner,
                    self.tag(Subject::TableGradient, owner),
                    roots,
                ),
            );
        }
        let tag = self.tag(Subject::TableGradient, self.group.worker);
        self.tables.letters = self
            .group
            .other_processes()
            .filter(has_tables)
            .map(|process| self.group.receive(process, tag))
            .collect::<Result<_>>()?;
        Ok(())
    }

    fn norm(&mut self) -> Result<f64> {
        let own = Mutex::new(self.tables.squares(&self.board.posted())?);
        self.with_pieces(|this, pieces| {
            this.each_piece(pieces, |piece| {
                let squares = piece.squares(&this.board.segments[piece.index], &this.board.posted());
                own.lock().unwrap().merge(&squares);
                Ok(())
            })
        })?;
        let mut total = Squares::default();
        self.group.all_gather(own.into_inner().unwrap())?.iter().for_each(|part| total.merge(part));
        Ok(total.norm())
    }

    fn update(&mut self, rules: &[Option<Rule>]) -> Result<()> {
        self.updated.iter_mut().zip(rules).for_each(|(updated, rule)| *updated = rule.is_some());
        self.with_pieces(|this, pieces| {
            this.each_piece(pieces, |piece| {
                let (flat, index, tag) =
                    (this.weights.flat(), piece.index, this.tag(Subject::Weights, piece.index));
                flat.write(index, |weights| {
                    piece.update(&this.board.segments[index], &this.board.posted(), rules, weights)
                })?;
                for process in this.group.other_processes().filter(|_| this.has_changed(index)) {
                    let flat = flat.clone();
                    this.group.send(process, move |wire| {
                        flat.read(index, |weights| wire.send(tag, &(), &[weights]))
                    });
                }
                Ok(())
            })
        })?;
        if self.tables_have_changed() {
            let changed = Arc::new(self.tables.update(&self.board.posted(), rules)?);
            for process in self.group.other_processes() {
                let (changed, tag) = (changed.clone(), self.tag(Subject::TableWeights, self.group.worker));
                self.group.send(process, move |wire| {
                    tables::send(wire, tag, changed.iter().map(|(table, rows)| (*table, 0, rows.borrowed())))
                });
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        for process in self.group.other_processes().filter(|_| self.tables_have_changed()) {
            let owner = self.counterpart(process);
            self.tables.land(owner, &self.group.receive(process, self.tag(Subject::TableWeights, owner))?)?;
        }
        self.group.meet((), |_, _| {
            self.board.clear();
            // The first pieces are the last to be sent, so this sleeps about once for each process.
            for piece in (0..self.board.segments.len()).filter(|&piece| self.has_changed(piece)) {
                self.elsewhere(piece)
                    .map(|process| self.group.receive(process, self.tag(Subject::Weights, piece)))
                    .transpose()?;
            }
            Ok(())
        })?;
        self.pieces.iter_mut().for_each(|piece| piece.letters.clear());
        self.tables.letters.clear();
        self.updated.fill(false);
        self.turn += 1;
        Ok(())
    }

    fn state(&self, _: bool) -> Result<Vec<Held>> {
        let dense = self.pieces.iter().flat_map(|piece| piece.state(&self.board.segments[piece.index]));
        Ok(dense.chain(self.tables.state()).collect())
    }
}
