//! What is checked of a plan before it runs, and what processes compare.

use std::collections::BTreeMap;

use super::builder::Plan;
use super::settings::Settings;
use super::spec::Purpose;
use crate::data::{Packing, SampleBy};
use crate::optim::{check_fraction, check_learning_rate, check_positive};
use crate::order::BLOCKS_THAT_MIX;
use crate::{DeviceKind, Error, Result, WireFormat};

const MOST_MICRO_BATCHES: u64 = 1 << 16;
/// With fewer on average, a split may have none, or several times its share.
const LEAST_HELD_OUT_DOCUMENTS: f64 = 5.0;
/// Each worker holds an epoch's plan, so a sampler may add only so many readings of blocks to it.
const MOST_SAMPLED_BLOCKS: u64 = 1 << 22;
const MOST_PREFETCHED: u64 = 1024;
const MOST_THREADS: u64 = 4096;
/// More threads than this spend their time waiting for one another.
const THREADS_PER_CORE: usize = 4;

impl Plan {
    /// Returns what the user should be told, such as a file left out, or a buffer too small to mix the data.
    pub fn warnings(&self) -> Vec<String> {
        let order = self.order();
        let drawn_sizes = self.block_sizes().repeat(self.draws_per_row().min(BLOCKS_THAT_MIX) as usize);
        let mixing = order.buffer_that_mixes(&drawn_sizes).map(|needed| {
            format!(
                "a shuffle buffer of {} rows holds so few of the data's blocks that rows sorted on disk \
                 will stay together; --shuffle-buffer {needed} would mix them",
                order.buffer_rows
            )
        });
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let crowding = self.settings.threads_per_worker.filter(|&threads| threads > THREADS_PER_CORE * cores);
        let crowding = crowding.map(|threads| {
            format!("--threads-per-worker is {threads}, and this host has {cores} cores, so steps may be very slow")
        });
        self.manifest.warnings.iter().cloned().chain(mixing).chain(crowding).collect()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Settings { batch_size, micro_batches, threads_per_worker, lr, .. } = self.settings;
        let within = |flag: &str, value: u64, least: u64, most: u64| {
            if (least..=most).contains(&value) {
                return Ok(());
            }
            Err(Error::settings(format!("{flag} is {value}; choose from {least} to {most}")))
        };
        within("--batch-size", batch_size, 1, u32::MAX.into())?;
        self.check_text_settings()?;
        self.check_sampler()?;
        if self.settings.wire == Some(WireFormat::Bf16) && self.settings.device == DeviceKind::Cuda {
            return Err(Error::settings(
                "--wire bf16 is for workers on the CPU; with --device cuda, give --wire f32",
            ));
        }
        within("--eval-batch-size", self.settings.eval_batch_size.unwrap_or(1), 1, u32::MAX.into())?;
        within("--eval-batches", self.settings.eval_batches.unwrap_or(1), 1, u64::MAX)?;
        within("--prefetch", self.settings.prefetch, 0, MOST_PREFETCHED)?;
        within("--shuffle-buffer", self.order().buffer_rows, 0, u32::MAX.into())?;
        within("--micro-batches", micro_batches.unwrap_or(1), 1, MOST_MICRO_BATCHES)?;
        within("--threads-per-worker", threads_per_worker.unwrap_or(1) as u64, 1, MOST_THREADS)?;
        if let Some(fraction) = self.settings.validation_split {
            check_positive("--validation-split", fraction)
                .and(check_fraction("--validation-split", fraction))?;
            if self.manifest.has_whole_documents()
                && (self.rows() as f64 * fraction) < LEAST_HELD_OUT_DOCUMENTS
            {
                return Err(Error::settings(format!(
                    "--validation-split takes whole documents, or parts of 1 MiB, and the data has only {}; give --eval, or --format lines",
                    self.rows()
                )));
            }
        }
        lr.map_or(Ok(()), check_learning_rate)
    }

    fn check_text_settings(&self) -> Result<()> {
        let Settings { batch_tokens, micro_batches_by_length, packing, .. } = &self.settings;
        match (batch_tokens, micro_batches_by_length) {
            (Some((_, 0)), _) => Err(Error::settings("a batch has a budget of 0 tokens; choose 1 or more")),
            (Some((column, _)), Some(other)) if column != other => Err(Error::settings(format!(
                "batches count the column {column:?}, and micro-batches {other:?}; give both the same"
            ))),
            _ if packing.is_none() && self.shares().is_some_and(|shares| shares.counts_tokens) => {
                Err(Error::settings("a mixture by tokens takes them from pack; call that, or mix by rows"))
            }
            _ => packing.iter().try_for_each(Packing::check),
        }
    }

    fn check_sampler(&self) -> Result<()> {
        let Some(sampler) = &self.settings.sampler else { return Ok(()) };
        let most = (MOST_SAMPLED_BLOCKS * self.largest_block()).min(u32::MAX.into());
        let problem = match sampler.num_samples {
            Some(draws) if !(1..=most).contains(&draws) => {
                &format!("a sampler's num_samples is {draws}; choose from 1 to {most}")
            }
            _ if self.shares().is_some() => {
                "a sampler and a mixture would both plan the epochs; give one of them"
            }
            _ if self.manifest.source.follows => {
                "a sampler needs files that stay the same; leave out --follow-files"
            }
            _ if self.settings.packing.is_some() && matches!(sampler.by, SampleBy::Feedback(_)) => {
                "a model reports on sequences, and a sampler draws documents; sample by a column, or do not pack"
            }
            _ => return Ok(()),
        };
        Err(Error::settings(problem))
    }

    /// Returns the settings that decide the rows of each step, besides the seed and the sizes. Each has its name.
    pub(crate) fn order_settings(&self) -> BTreeMap<String, String> {
        let resolved = self.resolved();
        let counts_tokens = self.settings.packing.is_some() || self.settings.batch_tokens.is_some();
        let names = ["packing", "batch_tokens", "mixture", "sampler"]
            .into_iter()
            .chain(counts_tokens.then_some("tokenizer"));
        let names = names.filter(|name| !resolved[name].is_null());
        names.map(|name| (name.to_owned(), resolved[name].to_string())).collect()
    }

    /// Returns the settings as JSON, with the shuffle buffer and the wire format that are in force.
    pub(crate) fn resolved(&self) -> serde_json::Value {
        let settings = Settings {
            shuffle_buffer: Some(self.order().buffer_rows),
            wire: Some(self.settings.wire.unwrap_or_default()),
            ..self.settings.clone()
        };
        let mut resolved = serde_json::to_value(settings).expect("settings are plain values");
        if let Some(shares) = self.shares() {
            resolved["mixture"] = shares.to_string().into();
        }
        resolved
    }

    pub(crate) fn describe_data(&self) -> String {
        format!("{} rows with the fingerprint {:016x}", self.rows(), self.manifest.fingerprint())
    }

    /// Returns the named values that all processes must have in common.
    pub(crate) fn facts(&self, purpose: &Purpose) -> Vec<(String, String)> {
        let settings = self.resolved();
        let settings = settings.as_object().into_iter().flatten().map(|(name, value)| {
            let value = if value.is_null() { "not set".to_owned() } else { value.to_string() };
            (format!("--{}", name.replace('_', "-")), value)
        });

        // The data comes before the settings, since other data changes the default buffer too.
        let facts = [
            ("epochflow", env!("CARGO_PKG_VERSION").to_owned()),
            ("the task", format!("{purpose:?}")),
            ("the data", self.describe_data()),
            ("the way to read it", self.manifest.source.describe_rules()),
            ("--skip-bad-rows", self.manifest.source.most_bad_rows().to_string()),
            // Each reader is an operator, and all workers must build the same dataflow.
            ("--readers", self.readers().to_string()),
            ("--follow-files", self.manifest.source.follows.to_string()),
        ];
        facts
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .chain(settings)
            .chain(self.settings.own.clone())
            .collect()
    }
}
