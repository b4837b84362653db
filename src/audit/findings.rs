//! Turns the consolidated tallies of an epoch into its balance, or into an error that names the rows.

use std::collections::BTreeMap;

use super::ledger::hash;
use crate::data::Manifest;
use crate::state::{Account, Audit, Epoch, Finding, Tally};
use crate::{Error, ErrorKind, Result};

/// All findings of one epoch, over all workers.
#[derive(Default)]
pub(crate) struct Findings(pub(crate) BTreeMap<Finding, Tally>);

impl Findings {
    /// Fills in the epoch's audit, unless a row was lost or repeated or too many were bad.
    pub(crate) fn check(&self, epoch: Epoch, manifest: &Manifest) -> Result<Epoch> {
        let audit = balance(epoch.epoch, &self.0, manifest)?;
        Ok(Epoch { bad_places: bad_places(audit.bad, &self.0, manifest)?, audit, ..epoch })
    }
}

fn balance(epoch: u64, findings: &BTreeMap<Finding, Tally>, manifest: &Manifest) -> Result<Audit> {
    let mut remainders = findings.iter().filter_map(|(finding, tally)| match finding {
        Finding::Remainder(block) => Some((*block, *tally)),
        _ => None,
    });
    if let Some((block, tally)) = remainders.next() {
        let others = match remainders.count() {
            0 => String::new(),
            count => format!(", and {count} more of the blocks are wrong"),
        };
        return Err(Error::new(
            ErrorKind::Audit,
            format!(
                "the audit of epoch {epoch} failed: {}{others}; an operator that drops or adds rows \
                 must declare them to the flow's ledger",
                describe(block, tally, manifest)
            ),
        ));
    }
    let total = |account| findings.get(&Finding::Total(account)).map_or(0, |(rows, _)| *rows as u64);
    Ok(Audit {
        planned: total(Account::Planned),
        added: total(Account::Added),
        dropped: total(Account::Dropped) + total(Account::Bad),
        bad: total(Account::Bad),
        untrained: total(Account::Untrained),
    })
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
        (None, block) if rows > 0 => format!("{rows} of {block} were lost"),
        (None, block) if rows < 0 => format!("{} of {block} were repeated or added", -rows),
        (None, block) => format!("of {block}, some were lost and as many repeated or added"),
    }
}
