//! The settings in `run.json`, with those that differ between runs first.

use serde_json::{Map, Value, json};
use twox_hash::XxHash3_64;

use super::chart::key;
use super::html::{count, details, note, table, text};
use super::run::Run;

/// The most names that are shown of a list of files or of columns.
const MOST_NAMES: usize = 4;

pub(super) fn settings(runs: &[Run]) -> String {
    let each: Vec<_> = runs.iter().map(|run| of_run(&run.about)).collect();
    // A map has each name once, and keeps the order of the files.
    let names: Map<_, _> = each.iter().flatten().map(|(name, _)| (name.clone(), Value::Null)).collect();
    let (same, different): (Vec<_>, Vec<_>) =
        names.keys().partition(|name| each.iter().all(|run| run.get(*name) == each[0].get(*name)));

    let row = |name: &&String| vec![heading(name), shown(each[0].get(*name))];
    let shared = table("words", &["setting", "value"], same.iter().map(row));
    let row = |run: &Run| {
        vec![key(run), format!("<code>{}</code>", text(&run.path.to_string_lossy())), command(run)]
    };
    let commands = table("words", &["run", "directory", "command"], runs.iter().map(row));
    let commands = details("Directories and commands", runs.len() == 1, &commands);
    let scope = note("As of each run's last start, and of its last phase unless one is named.");
    if runs.len() == 1 {
        return scope + &shared + &commands;
    }

    let headings: Vec<_> = ["setting".to_owned()].into_iter().chain(runs.iter().map(key)).collect();
    let row = |name: &&String| {
        let cell = |run: &Map<_, _>| match run.get(*name) {
            value if value == each[0].get(*name) => shown(value),
            value => format!("<mark>{}</mark>", shown(value)),
        };
        [heading(name)].into_iter().chain(each.iter().map(cell)).collect()
    };
    let differences = match different.is_empty() {
        true => note("No setting differs."),
        false => table("words", &headings, different.iter().map(row)),
    };
    scope + &differences + &details("Settings that all runs share", false, &shared) + &commands
}

fn of_run(about: &Value) -> Map<String, Value> {
    let mut all = Map::new();
    let program = about["command"][0].as_str().and_then(|path| path.rsplit('/').next());
    flatten("executable", &json!(program), &mut all);
    flatten("", &about["cluster"], &mut all);
    flatten("", &about["settings"], &mut all);
    flatten("data", &data(&about["manifest"]), &mut all);
    for (index, phase) in about["earlier_phases"].as_array().into_iter().flatten().enumerate() {
        flatten(&format!("phase {index}"), &phase["settings"], &mut all);
        flatten(&format!("phase {index} data"), &data(&phase["manifest"]), &mut all);
    }
    flatten("version of", &about["versions"], &mut all);
    all
}

fn flatten(name: &str, value: &Value, all: &mut Map<String, Value>) {
    match value {
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(field, value)| flatten(format!("{name} {field}").trim_start(), value, all));
        }
        _ if name.is_empty() => {}
        _ => _ = all.insert(name.to_owned(), value.clone()),
    }
}

/// Summarises a manifest. The fingerprint covers every file and column, and not where the files are mounted.
fn data(manifest: &Value) -> Value {
    let each =
        |list: &str, field| manifest[list].as_array().into_iter().flatten().map(move |one| &one[field]);
    let some = |list, field| {
        let names: Vec<_> = each(list, field).take(MOST_NAMES).filter_map(Value::as_str).collect();
        match each(list, field).skip(MOST_NAMES).count() {
            0 => names.join(", "),
            more => format!("{} and {} more", names.join(", "), count(more as u64)),
        }
    };
    let content = json!([manifest["columns"], each("files", "fingerprint").collect::<Vec<_>>()]);
    json!({
        "rows": manifest["rows"],
        "files": some("files", "path"),
        "columns": some("columns", "name"),
        "fingerprint": format!("{:016x}", XxHash3_64::oneshot(content.to_string().as_bytes())),
    })
}

/// Formats a setting's name so that a narrow screen breaks it between its words.
fn heading(name: &str) -> String {
    text(name).replace('_', "_<wbr>")
}

fn shown(value: Option<&Value>) -> String {
    match value {
        None => "<small>–</small>".to_owned(),
        Some(Value::Null) => "<small>not set</small>".to_owned(),
        Some(Value::String(words)) if words.len() > 16 => {
            format!("<span class='long'>{}</span>", text(words))
        }
        Some(Value::String(words)) => text(words),
        Some(other) => text(&other.to_string()),
    }
}

/// Shows the run's command, quoted as a shell would need it.
fn command(run: &Run) -> String {
    let quoted = |word: &str| {
        let is_plain = word.chars().all(|one| one.is_alphanumeric() || "-_./:=,+@%".contains(one));
        if is_plain && !word.is_empty() {
            word.to_owned()
        } else {
            format!("'{}'", word.replace('\'', "'\\''"))
        }
    };
    let words = run.about["command"].as_array().into_iter().flatten().filter_map(Value::as_str);
    format!("<code>{}</code>", text(&words.map(quoted).collect::<Vec<_>>().join(" ")))
}
