//! The audit: each epoch's balance, checked against the rows of its steps.

use super::chart::key;
use super::html::{badge, count, counted, details, note, span, table};
use super::run::{EpochCounts, Run};
use crate::cli::lines::Balance;

/// The most rows in a run's table. Failed epochs come first when it has to be cut.
const MOST_ROWS: usize = 200;

fn cells(counts: &EpochCounts) -> Vec<String> {
    let verdict = match counts.passed() {
        Some(true) => badge("good", "passed"),
        Some(false) => badge("bad", "FAILED"),
        None if counts.is_doubtful => badge("open", "log damaged"),
        None => badge("open", "not complete"),
    };
    let claimed = match &counts.claimed {
        Some((rows, Balance { planned, added, dropped, bad, .. })) => {
            [*planned, *added, *dropped, *bad, *rows].map(count)
        }
        None => ["–"; 5].map(str::to_owned),
    };
    [&[verdict][..], &claimed, &[count(counts.trained)]].concat()
}

pub(super) fn verdict(run: &Run) -> String {
    match run.epoch_counts.values().filter(|counts| counts.passed() == Some(true)).count() {
        _ if run.audit_has_failed() => badge("bad", "FAILED"),
        0 => badge("open", "no verdict"),
        passed => badge("good", &format!("{} passed", counted(passed as u64, "epoch"))),
    }
}

pub(super) fn audit(runs: &[Run]) -> String {
    let one = |run: &Run| {
        let summary = format!("{} {}", key(run), verdict(run));
        details(&summary, runs.len() == 1 || run.audit_has_failed(), &epochs(run))
    };
    note(
        "An epoch passes if planned + added − dropped rows were trained, each once, and its steps have \
         as many. Bad rows are among the dropped. \
         <code>epochflow audit RUN</code> also checks the sample log.",
    ) + &runs.iter().map(one).collect::<String>()
}

fn epochs(run: &Run) -> String {
    // Epochs that follow each other with the same numbers share a row.
    let mut rows: Vec<(u64, u64, bool, Vec<String>)> = Vec::new();
    for (&epoch, counts) in &run.epoch_counts {
        let cells = cells(counts);
        match rows.last_mut() {
            Some((_, last, _, same)) if *last + 1 == epoch && *same == cells => *last = epoch,
            _ => rows.push((epoch, epoch, counts.passed() != Some(false), cells)),
        }
    }
    let mut markup = String::new();
    if run.audit_has_failed() {
        markup += "<p class='error'>The audit has failed; do not use this run's model.</p>\n";
    }
    if rows.is_empty() {
        return markup + &note("No step has been taken.");
    }
    if rows.len() > MOST_ROWS {
        rows.sort_by_key(|(_, _, is_sound, _)| *is_sound);
        rows.truncate(MOST_ROWS);
        markup += &note(&format!(
            "Only {MOST_ROWS} rows are shown, failures first. \
             <code>epochflow audit RUN</code> gives every epoch."
        ));
    }
    let headings = ["epoch", "verdict", "planned", "added", "dropped", "bad", "trained", "in its steps"];
    let rows = rows.into_iter().map(|(first, last, _, cells)| [vec![span(first, last)], cells].concat());
    markup + &table("numbers", &headings, rows)
}
