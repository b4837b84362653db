//! The page: its head, the summary of the runs, and the order of the sections.

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::chart::{key, legend_style};
use super::html::{badge, count, note, table, text};
use super::run::{Run, State};
use super::{curves, settings, speed, verdicts};

const STYLE: &str = include_str!("style.css");

pub(super) fn page(runs: &[Run]) -> String {
    let (title, settings_title) = match runs {
        [run] => (text(&run.name), "Settings"),
        _ => (format!("{} runs compared", runs.len()), "Settings that differ"),
    };
    let mut sections = vec![
        ("summary", "Summary", summary(runs)),
        ("speed", "Speed", speed::speed(runs)),
        ("training", "Training", curves::training(runs)),
        ("evaluation", "Evaluation", curves::evaluation(runs)),
        ("epochs", "Time and memory", curves::epochs(runs)),
        ("workers", "Time split", speed::time_split(runs)),
        ("audit", "Audit", verdicts::audit(runs)),
    ];
    // In a comparison, the differences explain all that follows.
    let place = if runs.len() > 1 { 2 } else { sections.len() };
    sections.insert(place, ("settings", settings_title, settings::settings(runs)));

    let links: String =
        sections.iter().map(|(id, title, _)| format!("<a href='#{id}'>{title}</a>")).collect();
    let section =
        |(id, title, body): &(_, _, _)| format!("<section id='{id}'><h2>{title}</h2>\n{body}</section>\n");
    let sections: String = sections.iter().map(section).collect();
    let style = STYLE.to_owned() + &runs.iter().map(legend_style).collect::<String>();
    let digest = BASE64_STANDARD.encode(Sha256::digest(&style));
    let version = env!("CARGO_PKG_VERSION");
    format!(
        "<!doctype html>\n<html lang='en'><head><meta charset='utf-8'>\n\
         <meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'sha256-{digest}'; \
         base-uri 'none'; form-action 'none'\">\n\
         <meta name='viewport' content='width=device-width, initial-scale=1'>\n\
         <title>{title} · epochflow report</title>\n<style>{style}</style></head>\n\
         <body><header><p>epochflow report</p><h1>{title}</h1><nav>{links}</nav></header>\n\
         <main>\n{sections}</main>\n\
         <footer>Made by epochflow {version}. \
         Epochs, phases and workers count from 0, as in the logs.</footer>\n\
         </body></html>\n"
    )
}

fn summary(runs: &[Run]) -> String {
    let row = |run: &Run| {
        let state = match run.state {
            State::Finished => badge("good", "finished"),
            State::CutShort => badge("open", "cut short"),
            State::Unfinished => badge("open", "unfinished"),
            State::NoModel => badge("open", "no model"),
            State::Failed(_) => badge("bad", "failed"),
        };
        vec![key(run), state, verdicts::verdict(run), count(run.steps), count(run.samples)]
    };
    table("numbers", &["run", "state", "audit", "steps", "samples seen"], runs.iter().map(row))
        + &runs.iter().map(remarks).collect::<String>()
}

fn remarks(run: &Run) -> String {
    let state = match run.state {
        State::Finished => None,
        State::CutShort => Some("It stopped at --max-steps, before its end."),
        State::Unfinished => Some("It is still in progress, or was interrupted or killed."),
        State::NoModel => Some("Its directory holds no model."),
        State::Failed(_) => Some("It ended with an error."),
    };
    let remarks: Vec<_> = state.into_iter().chain(run.notes.iter().map(String::as_str)).collect();
    if remarks.is_empty() {
        return String::new();
    }
    let mut markup = note(&format!("{} {}", key(run), text(&remarks.join(" "))));
    if let State::Failed(error) = &run.state {
        markup +=
            &format!("<pre class='error'>{}</pre>\n", error.lines().map(text).collect::<Vec<_>>().join("\n"));
    }
    markup
}
