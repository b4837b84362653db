//! The speed per sample, and what the workers spent their time on.

use super::axis::Axis;
use super::chart::{Plot, key};
use super::html::{count, counted, details, note, number, table};
use super::logs::Split;
use super::run::Run;
use super::timing::Timing;

/// The names of [`Split::parts`], which are also classes in `style.css`.
const PARTS: [(&str, &str); 4] = [
    ("compute", "the model and the optimizer"),
    ("data", "waiting for a batch"),
    ("communication", "exchanging with and waiting for other workers"),
    ("other", "the rest, such as checkpoints"),
];

pub(super) fn speed(runs: &[Run]) -> String {
    let rate = |run: &Run| run.timing.as_ref()?.rows_per_second();
    let Some(fastest) = runs.iter().filter_map(rate).reduce(f64::max) else {
        return note("No epoch with any rows is complete, so there is no speed to show.");
    };
    let row = |run: &Run| {
        let (Some(timing), Some(own)) = (&run.timing, rate(run)) else {
            return [&key(run), "–", "–", "–", "", "–", "no complete epoch"].map(str::to_owned).to_vec();
        };
        let ratio =
            rate(&runs[0]).map_or("–".to_owned(), |first| format!("<b>{}×</b>", number(own / first)));
        let bar =
            format!("<svg class='bar'><rect class='rate' width='{:.2}%'/></svg>", 100.0 * own / fastest);
        vec![key(run), ratio, number(1e6 / own), number(own), bar, workers(run, timing), timing.epochs()]
    };
    let mut headings =
        vec!["run", "speed against the first", "µs per sample", "rows/s", "", "workers", "measured over"];
    let mut rows: Vec<_> = runs.iter().map(row).collect();
    if let [only] = &mut rows[..] {
        for comparison in [4, 1] {
            headings.remove(comparison);
            only.remove(comparison);
        }
    }
    let no_ratio = "The first run has no speed to compare with; name another first.";
    note(
        "Over each run's last complete epochs with one phase and one number of workers. \
         Waits for data count, and evaluation does not.",
    ) + &table("numbers", &headings, rows)
        + &rate(&runs[0]).map_or(note(no_ratio), |_| String::new())
}

/// Shows the number of workers. `run.json` has only the last start's, and the timed epochs may have had others.
fn workers(run: &Run, timing: &Timing) -> String {
    let of = |name| run.about["cluster"][name].as_u64();
    match (timing.workers.len(), of("processes").zip(of("workers_per_process"))) {
        (0, Some((processes, each))) => {
            format!("{} <small>at the last start</small>", count(processes.saturating_mul(each)))
        }
        (0, None) => "–".to_owned(),
        (logged, _) => count(logged as u64),
    }
}

pub(super) fn time_split(runs: &[Run]) -> String {
    let timed = runs.iter().filter_map(|run| Some((run, run.timing.as_ref()?)));
    let timed: Vec<_> = timed.filter(|(_, timing)| timing.mean.total() > 0.0).collect();
    if timed.is_empty() {
        return note("No complete epoch has a record of the time split.");
    }
    let entry =
        |(part, meaning)| format!("<span><i class='{part}'></i>{part} <small>{meaning}</small></span>");
    let legend: String = PARTS.map(entry).concat();
    let headings: Vec<_> =
        ["run", "mean over workers"].into_iter().chain(PARTS.map(|(part, _)| part)).collect();
    let charts: String = timed.iter().map(|(run, timing)| by_worker(run, timing)).collect();
    let tables: String = timed.iter().map(|(run, timing)| worker_table(run, timing)).collect();
    format!(
        "<div class='legend'>{legend}</div>\n{}<div class='charts'>\n{charts}</div>\n{tables}",
        table("numbers", &headings, timed.iter().map(|(run, timing)| percentages(run, &timing.mean)))
    )
}

/// Returns each part's name, and where it starts and ends when the parts are laid end to end.
fn stacked(split: &Split) -> impl Iterator<Item = (&'static str, f64, f64)> {
    PARTS.into_iter().zip(split.parts()).scan(0.0, |end, ((part, _), seconds)| {
        let start = *end;
        *end += seconds.max(0.0);
        Some((part, start, *end))
    })
}

fn percentages(run: &Run, split: &Split) -> Vec<String> {
    let percent = |seconds: f64| 100.0 * seconds / split.total();
    let segment = |(part, start, end)| {
        format!("<rect class='{part}' x='{:.2}%' width='{:.2}%'/>", percent(start), percent(end - start))
    };
    let bar = format!("<svg class='bar'>{}</svg>", stacked(split).map(segment).collect::<String>());
    [key(run), bar]
        .into_iter()
        .chain(split.parts().map(|seconds| format!("{:.1}%", percent(seconds))))
        .collect()
}

/// Draws a column for each worker.
fn by_worker(run: &Run, timing: &Timing) -> String {
    let Some(longest) = timing.workers.iter().map(Split::total).reduce(f64::max) else {
        return String::new();
    };
    let workers = timing.workers.len() as f64;
    let plot =
        Plot { x: Axis::counting(-0.5, workers - 0.5), y: Axis::from_zero(longest), x_title: "worker" };
    // Gaps between many columns would be thinner than a pixel.
    let half_width = if workers > 32.0 { 0.5 } else { (workers * 0.1).min(0.4) };
    let mut drawn = String::new();
    for (index, worker) in timing.workers.iter().enumerate() {
        let times = stacked(worker).map(|(part, start, end)| format!(", {part} {} s", number(end - start)));
        drawn += &format!("<g><title>worker {index}{}</title>", times.collect::<String>());
        for (part, start, end) in stacked(worker) {
            let (left, top) = plot.place((index as f64 - half_width, end));
            let (right, bottom) = plot.place((index as f64 + half_width, start));
            let width = right - left;
            let height = bottom - top;
            drawn += &format!(
                "<rect class='{part}' x='{left:.3}%' y='{top:.2}%' width='{width:.3}%' height='{height:.2}%'/>"
            );
        }
        drawn += "</g>\n";
    }
    plot.figure(&run.name, &format!("seconds in {}", timing.epochs()), &drawn)
}

fn worker_table(run: &Run, timing: &Timing) -> String {
    if timing.workers.is_empty() {
        return String::new();
    }
    let times = PARTS.map(|(part, _)| format!("{part}, s"));
    let headings = [&["worker".to_owned()][..], &times, &["bytes sent", "messages sent"].map(str::to_owned)];
    let row = |(index, worker): (usize, &Split)| {
        let sent = [worker.bytes_sent, worker.messages_sent].map(count);
        [&[index.to_string()][..], &worker.parts().map(number), &sent].concat()
    };
    let workers = counted(timing.workers.len() as u64, "worker");
    details(
        &format!("{} <small>{workers} in {}</small>", key(run), timing.epochs()),
        false,
        &table("numbers", &headings.concat(), timing.workers.iter().enumerate().map(row)),
    )
}
