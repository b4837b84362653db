//! The sections of curves: training, evaluation and epochs.

use std::collections::{BTreeMap, BTreeSet};

use super::chart::{self, XAxis, key};
use super::curve::Curve;
use super::html::{count, note, number, table, text};
use super::logs::Scores;
use super::run::{Losses, Run};

pub(super) fn training(runs: &[Run]) -> String {
    let chart = |title, curve: fn(&Run) -> &Curve| {
        chart::lines(title, "", XAxis::Samples, runs, |run| Some(curve(run)))
    };
    let charts = losses(runs, "Training loss", |run| &run.training)
        + &chart("Learning rate", |run| &run.learning_rate)
        + &chart("Gradient norm", |run| &run.gradient_norm)
        + &chart("Loss scale", |run| &run.loss_scale);
    let marks = [
        ("A head's loss is before its weight.", runs.iter().any(|run| !run.training.heads.is_empty())),
        (
            "Where steps are merged, the line is their mean and the band runs from the lowest to the highest.",
            runs.iter().any(|run| run.learning_rate.is_merged()),
        ),
        ("A dotted upright line starts a phase.", runs.iter().any(|run| run.phase_starts.len() > 1)),
        ("A × above a chart marks a value that is not finite.", charts.contains("class='cross'")),
    ];
    let marks: Vec<_> = marks.into_iter().filter_map(|(remark, applies)| applies.then_some(remark)).collect();
    let marks = if marks.is_empty() { String::new() } else { note(&marks.join(" ")) };
    marks + &grid(runs, &charts, "No step has been taken.")
}

pub(super) fn evaluation(runs: &[Run]) -> String {
    let charts =
        named(runs, "", |run| &run.metrics) + &losses(runs, "Evaluation loss", |run| &run.evaluation);
    grid(runs, &charts, "No evaluation was made during training.") + &scores(runs)
}

pub(super) fn epochs(runs: &[Run]) -> String {
    let chart = |title, unit, curve: fn(&Run) -> &Curve| {
        chart::lines(title, unit, XAxis::Epochs, runs, |run| Some(curve(run)))
    };
    let charts = chart("Time per epoch", "seconds", |run| &run.seconds)
        + &chart("Time per sample", "µs", |run| &run.microseconds_per_sample)
        + &chart("Memory of process 0", "MiB resident", |run| &run.mebibytes);
    grid(runs, &charts, "No epoch is complete.")
}

fn grid(runs: &[Run], charts: &str, if_none: &str) -> String {
    match charts {
        "" => note(if_none),
        _ => format!("{}<div class='charts'>\n{charts}</div>\n", chart::legend(runs)),
    }
}

fn losses(runs: &[Run], title: &str, losses: fn(&Run) -> &Losses) -> String {
    chart::lines(title, "total", XAxis::Samples, runs, |run| Some(&losses(run).total))
        + &named(runs, &format!("head, {}", title.to_lowercase()), |run| &losses(run).heads)
}

/// Draws a chart for each name that any run has.
fn named(runs: &[Run], unit: &str, curves: impl Fn(&Run) -> &BTreeMap<String, Curve>) -> String {
    let names: BTreeSet<_> = runs.iter().flat_map(|run| curves(run).keys()).collect();
    let chart = |name: &String| chart::lines(name, unit, XAxis::Samples, runs, |run| curves(run).get(name));
    names.into_iter().map(chart).collect()
}

fn scores(runs: &[Run]) -> String {
    let scored: Vec<_> = runs.iter().filter_map(|run| Some((run, run.scores.as_ref()?))).collect();
    if scored.is_empty() {
        return String::new();
    }
    let metrics: BTreeSet<_> = scored.iter().flat_map(|(_, scores)| scores.metrics.keys()).collect();
    let mut headings = ["run", "rows", "loss"].map(str::to_owned).to_vec();
    headings.extend(metrics.iter().map(|name| text(name)));
    let row = |(run, scores): &(&Run, &Scores)| {
        let left_out = [(scores.bad_rows, "bad"), (scores.unscored_rows, "unscored")];
        let left_out = left_out.iter().filter(|(rows, _)| *rows > 0);
        let left_out: String =
            left_out.map(|(rows, why)| format!(" <small>{} {why}</small>", count(*rows))).collect();
        let metric =
            |name: &&String| scores.metrics.get(*name).map_or("–".to_owned(), |value| number(value.0));
        let first = [key(run), count(scores.rows) + &left_out, number(scores.loss.0)];
        first.into_iter().chain(metrics.iter().map(metric)).collect()
    };
    "<h3>The saved model</h3>\n".to_owned()
        + &note("On the test data if the run had any, and otherwise on its evaluation data.")
        + &table("numbers", &headings, scored.iter().map(row))
}
