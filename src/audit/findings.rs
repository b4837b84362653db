//! Turns the consolidated tallies of an epoch into its balance, or into an error that names the rows.

use std::collections::BTreeMap;

use super::ledger::hash;
use crate::data::Manifest;
use crate::plan::Plan;
use crate::state::{Account, Audit, Epoch, Finding, SourceAudit, Tally, Unit};
use crate::wording::counted;
use crate::{Error, ErrorKind, Result};

/// All findings of one epoch, over all workers.
#[derive(Default)]
pub(crate) struct Findings(pub(crate) BTreeMap<Finding, Tally>);

impl Findings {
    /// Fills in the epoch's audit, unless a row or a token was lost or repeated, or too many rows were bad.
    /// `resumed` is the epoch within which the run has resumed.
    pub(crate) fn check(&self, epoch: Epoch, plan: &Plan, resumed: Option<u64>) -> Result<Epoch> {
        let manifest = &plan.manifest;
        self.check_remainders(epoch.epoch, resumed == Some(epoch.epoch), manifest)?;
        let tokens = |source| plan.settings.packing.as_ref().map(|_| self.balance(Unit::Tokens, source));
        let names = plan.shares().into_iter().flat_map(|shares| &shares.names);
        let source = |(at, name): (u32, &String)| SourceAudit {
            name: name.clone(),
            rows: self.balance(Unit::Rows, Some(at)),
            tokens: tokens(Some(at)),
        };
        let audit = self.balance(Unit::Rows, None);
        Ok(Epoch {
            bad_places: bad_places(audit.bad, &self.0, manifest)?,
            audit,
            token_audit: tokens(None),
            sources: (0..).zip(names).map(source).collect(),
            ..epoch
        })
    }

    fn check_remainders(&self, epoch: u64, is_resumed: bool, manifest: &Manifest) -> Result<()> {
        let mut remainders = self.0.iter().filter_map(|(finding, tally)| match finding {
            Finding::Remainder(unit, block) => Some((*unit, *block, *tally)),
            _ => None,
        });
        let Some((unit, block, tally)) = remainders.next() else { return Ok(()) };
        let others = match remainders.filter(|other| other.0 == unit).count() {
            0 => String::new(),
            count => format!(", and the audit also failed in {}", counted(count, "other block")),
        };
        let (problem, advice) = match unit {
            Unit::Rows if is_resumed => (
                describe(block, tally, manifest),
                "the epoch was resumed, so look for an operator that has lost state which it keeps outside \
                 Flow::state, or that drops or adds rows without declaring them to the flow's ledger",
            ),
            Unit::Rows => (
                describe(block, tally, manifest),
                "an operator that drops or adds rows must declare them to the flow's ledger",
            ),
            Unit::Tokens => (
                describe_tokens(block, tally, manifest),
                "a stage after pack must keep each sequence's labels as they are",
            ),
        };
        Err(Error::new(
            ErrorKind::Audit,
            format!("the audit of epoch {epoch} failed: {problem}{others}; {advice}"),
        ))
    }

    /// Returns the balance of one source of a mixture, or of all the data.
    fn balance(&self, unit: Unit, source: Option<u32>) -> Audit {
        let total = |account| {
            let [first, last] =
                [0, u32::MAX].map(|edge| Finding::Total(unit, account, source.unwrap_or(edge)));
            self.0.range(first..=last).map(|(_, (count, _))| *count as u64).sum::<u64>()
        };
        Audit {
            planned: total(Account::Planned),
            added: total(Account::Added),
            dropped: total(Account::Dropped) + total(Account::Bad),
            bad: total(Account::Bad),
            untrained: total(Account::Untrained),
        }
    }
}

/// Names the first few bad rows, or fails if there are too many.
fn bad_places(bad: u64, findings: &BTreeMap<Finding, Tally>, manifest: &Manifest) -> Result<String> {
    let places = findings.iter().filter_map(|(finding, tally)| match finding {
        Finding::BadRows(block) => Some(
            single_row(*block, *tally, manifest)
                .unwrap_or_else(|| format!("{} in {}", tally.0, manifest.name_rows(manifest.ids(*block)))),
        ),
        _ => None,
    });
    let places = places.take(3).collect::<Vec<_>>().join("; ");
    let most = manifest.source.most_bad_rows();
    if bad > most {
        return Err(Error::data(format!(
            "{bad} rows are bad, more than --skip-bad-rows {most} allows, among them {places}; `epochflow inspect --check` says why"
        )));
    }
    Ok(places)
}

/// If one source row is all that a tally has, the sum of hashes tells which.
fn single_row(block: u32, (rows, hashes): Tally, manifest: &Manifest) -> Option<String> {
    let id = manifest.ids(block).find(|&id| rows != 0 && hash(id) * std::num::Wrapping(rows) == hashes)?;
    Some(manifest.name_rows(id..id + 1))
}

fn describe(block: u32, tally @ (rows, _): Tally, manifest: &Manifest) -> String {
    match (single_row(block, tally, manifest), manifest.name_rows(manifest.ids(block))) {
        (Some(row), _) if rows > 0 => format!("{row} was lost"),
        (Some(row), _) => format!("{row} was repeated"),
        (None, block) if rows > 0 => format!("{rows} of the samples from {block} were lost"),
        (None, block) if rows < 0 => format!("{} of the samples from {block} were repeated or added", -rows),
        (None, block) => format!("of the samples from {block}, some were lost and as many repeated or added"),
    }
}

fn describe_tokens(block: u32, (count, _): Tally, manifest: &Manifest) -> String {
    let rows = manifest.name_rows(manifest.ids(block));
    match count {
        0 => format!("tokens of {rows} were changed or moved"),
        1.. => format!("{rows} lost {}", counted(count, "token")),
        _ => format!("{rows} gained {}", counted(-count, "token")),
    }
}
