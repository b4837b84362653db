//! `epochflow report`.

use std::fs;

use serde_json::{Value, json};

use crate::processes::Scratch;
use crate::support::assert_says;

fn log(lines: impl IntoIterator<Item = Value>) -> String {
    lines.into_iter().map(|line| format!("{line}\n")).collect()
}

fn step(step: u64, epoch: u64, rows: u64, loss: f64) -> Value {
    json!({
        "step": step, "epoch": epoch, "phase": 0, "rows": rows,
        "loss": loss, "heads": {"main": loss}, "lr": 0.1,
    })
}

/// A finished run whose epochs have 1,000 rows each, and these seconds and workers.
fn write_run(scratch: &Scratch, run: &str, batch: u64, epochs: &[(f64, usize)]) {
    let write = |name, content: String| scratch.write(&format!("{run}/{name}"), content);
    let per_epoch = 1000 / batch;
    let epoch = |(epoch, &(seconds, workers)): (usize, &(f64, usize))| {
        let time = json!({
            "data": seconds / 8.0, "compute": seconds / 2.0, "communication": seconds * 0.375, "other": 0,
        });
        let mut worker = time.clone();
        worker["bytes_sent"] = json!(4000);
        worker["messages_sent"] = json!(7);
        json!({
            "epoch": epoch, "phase": 0, "rows": 1000, "seconds": seconds, "rss_bytes": 3 << 20,
            "audit": {"planned": 1002, "added": 0, "dropped": 2, "bad": 1},
            "time": time, "workers": vec![worker; workers],
        })
    };
    let steps = (0..per_epoch * epochs.len() as u64).map(|at| step(at, at / per_epoch, batch, 2.0));
    let evaluation =
        json!({"rows": 9, "loss": 0.5, "heads": {}, "accuracy": 0.75, "steps": per_epoch, "phase": 0});
    write("run.json", json!({"format": 1, "settings": {"seed": 7, "batch_size": batch}}).to_string());
    write("steps.jsonl", log(steps));
    write("epochs.jsonl", log(epochs.iter().enumerate().map(epoch)));
    write("evaluations.jsonl", log([evaluation]));
    write("model.safetensors", String::new());
}

fn page(scratch: &Scratch, runs: &str) -> String {
    scratch.tool(&format!("report {runs}")).succeeded();
    String::from_utf8(scratch.bytes("report.html")).unwrap()
}

/// The text of a section, with a space between the pieces.
fn section(page: &str, id: &str) -> String {
    let (_, rest) = page.split_once(&format!("<section id='{id}'")).unwrap();
    let pieces =
        rest.split("</section>").next().unwrap().split('<').map(|piece| piece.split_once('>').unwrap().1);
    pieces.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_report_has_the_numbers_of_a_real_run() {
    let scratch = Scratch::new();
    scratch.autoencoder("--out run --epochs 1 --batch-size 2000 --validation-split 0.1").succeeded();
    scratch.autoencoder("--out empty --max-steps 0").succeeded();
    let page = page(&scratch, "run empty");
    let epoch = &scratch.lines("run/epochs.jsonl")[0];
    let rows = epoch["rows"].as_u64().unwrap();
    let rows = format!("{},{:03}", rows / 1000, rows % 1000);
    assert_says(
        section(&page, "summary"),
        &[&format!("run finished 1 epoch passed 3 {rows}"), "empty cut short no verdict 0 0"],
    );
    let loss = scratch.lines("run/steps.jsonl")[0]["loss"].as_f64().unwrap();
    assert_says(
        section(&page, "training"),
        &[&format!("run: {loss:.3} (samples seen: 2,000)"), "decoder head"],
    );
    assert_says(
        section(&page, "evaluation"),
        &["accuracy", &format!("(samples seen: {rows})"), "The saved model"],
    );
    assert_says(section(&page, "speed"), &["run 1.000×", "epoch 0", "no complete epoch"]);
    assert_says(section(&page, "audit"), &["0 passed 6,000 0"]);
}

#[test]
fn runs_are_compared_by_the_sample() {
    let scratch = Scratch::new();
    write_run(&scratch, "laptop/run", 100, &[(3.0, 1), (1.0, 1)]);
    write_run(&scratch, "cluster/run", 500, &[(9.0, 2), (0.25, 64), (0.25, 64)]);
    let page = page(&scratch, "laptop/run cluster/run");
    assert_says(
        section(&page, "speed"),
        &["laptop/run 1.000× 2,000 500.0 1 epochs 0–1", "cluster/run 8.000× 250.0 4,000 64 epochs 1–2"],
    );
    assert_says(section(&page, "settings"), &["cluster/run batch_ size 100 500 Settings that all", "seed 7"]);
    assert_says(
        section(&page, "evaluation"),
        &["laptop/run: 0.7500 (samples seen: 1,000)", "cluster/run: 0.7500 (samples seen: 1,000)"],
    );
    assert_says(section(&page, "epochs"), &["cluster/run: 9.000 (epoch: 0)", "laptop/run: 3.000 (epoch: 1)"]);
    assert_says(
        section(&page, "workers"),
        &["cluster/run 50.0% 12.5% 37.5% 0.0%", "63 0.2500 0.06250 0.1875 0 8,000 14"],
    );
    assert_says(section(&page, "audit"), &["0–2 passed 1,002 0 2 1 1,000 1,000"]);
}

#[test]
fn a_long_run_that_was_killed_keeps_its_spike_in_a_small_page() {
    let scratch = Scratch::new();
    write_run(&scratch, "run", 1, &[]);
    let loss = |at| match at {
        54_321 => 9.0,
        70_000 => f64::NAN,
        _ => 1.0,
    };
    scratch.write("run/steps.jsonl", log((0..100_000).map(|at| step(at, 0, 1, loss(at)))) + "{\"step\":1000");
    scratch.write("run/.training", "");
    let page = page(&scratch, "run");
    assert!(page.len() < 100_000, "{}", page.len());
    assert_says(
        section(&page, "summary"),
        &["unfinished no verdict 100,000 100,000", "steps.jsonl is cut short"],
    );
    assert_says(section(&page, "training"), &["not finite (samples seen: 70,001)"]);
    // In percent from the top left, on an axis from 0 to 10.
    assert!(page.contains(" 54.32 10.0 "));
}

#[test]
fn a_run_is_cut_short_only_if_its_limit_came_before_its_end() {
    let scratch = Scratch::new();
    write_run(&scratch, "run", 500, &[(1.0, 1), (1.0, 1)]);
    for (settings, earlier_phases, state) in [
        (json!({"epochs": 3, "max_steps": 4}), 0, "cut short"),
        (json!({"epochs": 2, "max_steps": 4}), 0, "finished"),
        // As when a callback has stopped it.
        (json!({"epochs": 3, "max_steps": 5}), 0, "finished"),
        (json!({"epochs": 1, "steps": 5, "max_steps": 4}), 0, "cut short"),
        (json!({"epochs": 3, "steps": 4, "max_steps": 4}), 0, "finished"),
        (json!({"epochs": 2, "max_steps": 4}), 1, "cut short"),
    ] {
        let earlier_phases = vec![json!({}); earlier_phases];
        let about = json!({"format": 1, "settings": settings, "earlier_phases": earlier_phases});
        scratch.write("run/run.json", about.to_string());
        assert_says(section(&page(&scratch, "run"), "summary"), &[&format!("run {state} 2 epochs passed")]);
    }
}

#[test]
fn steps_in_another_precision_than_the_last_starts_are_noted() {
    let scratch = Scratch::new();
    write_run(&scratch, "run", 250, &[(1.0, 1)]);
    let mut steps = [0, 1, 2, 3].map(|at| step(at, 0, 250, 1.0));
    steps[0]["loss_scale"] = json!(65536.0);
    scratch.write("run/steps.jsonl", log(steps));
    for (precision, note) in [("f32", "took 1 step in f16"), ("f16", "took 3 steps in f32 or bf16")] {
        scratch.write("run/run.json", json!({"format": 1, "settings": {"precision": precision}}).to_string());
        assert_says(section(&page(&scratch, "run"), "summary"), &[note]);
    }
}

#[test]
fn values_at_the_ends_of_the_range_are_drawn() {
    let scratch = Scratch::new();
    write_run(&scratch, "run", 1, &[]);
    let nearly_one = 1.0 + f64::EPSILON;
    for losses in [
        [f64::MAX, f64::MIN],
        [5e-324, f64::MAX],
        [1e-200, f64::MAX],
        [0.0, 5e-324],
        [1.0, nearly_one],
        [f64::NAN; 2],
    ] {
        scratch.write("run/steps.jsonl", log([step(0, 0, 1, losses[0]), step(1, 0, 1, losses[1])]));
        let page = page(&scratch, "run");
        assert!(page.len() < 30_000 && !page.contains("NaN") && !page.contains("inf%"), "{losses:?}");
    }
}

#[test]
fn names_stay_text() {
    let scratch = Scratch::new();
    let name = "<img/src='x'>&\u{1b}\u{202e}";
    write_run(&scratch, name, 1000, &[(1.0, 1)]);
    let write = |file, content: String| scratch.write(&format!("{name}/{file}"), content);
    let mut line = step(0, 0, 1000, 1.0);
    line["heads"] = json!({name: 1.0});
    write("steps.jsonl", log([line]));
    write(
        "evaluations.jsonl",
        log([json!({"rows": 1, "loss": 1, "heads": {}, name: 1, "steps": 1, "phase": 0})]),
    );
    write("eval.json", json!({"rows": 1, "loss": 1, "heads": {}, name: 1}).to_string());
    let about = json!({
        "format": 1, "command": [name], "settings": {name: [name]}, "manifest": {"files": [{"path": name}]},
    });
    write("run.json", about.to_string());
    write_run(&scratch, "failed", 1000, &[]);
    scratch.write("failed/error.txt", format!("{name}\nmore\n"));

    let escaped = "&lt;img/src=&#39;x&#39;&gt;&amp;\\u{1b}\\u{202e}";
    for page in [page(&scratch, name), page(&scratch, &format!("failed {name}"))] {
        assert!(!page.contains("<img") && !page.contains(['\u{1b}', '\u{202e}']) && !page.contains("http:"));
        assert_says(page, &["default-src 'none'", &format!("<figcaption><bdi>{escaped}</bdi>")]);
    }
    assert_says(
        section(&page(&scratch, "failed"), "summary"),
        &["failed failed", &format!("{escaped} more")],
    );
}

#[test]
fn what_is_wrong_with_a_run_is_said() {
    let scratch = Scratch::new();
    scratch.tool("report nowhere").failed(2, &["\"nowhere\" holds no run.json"]);
    write_run(&scratch, "run", 500, &[(1.0, 1)]);
    let first = step(0, 0, 500, 1.0);
    scratch.write("run/steps.jsonl", format!("{first}\n{{\"step\":1,\n{first}\n"));
    scratch.tool("report run").failed(2, &["steps.jsonl\", line 2: it is damaged", "restore the file"]);
    scratch.write("run/steps.jsonl", log([first.clone(), step(2, 0, 500, 1.0)]));
    scratch.tool("report run").failed(2, &["line 2", "step 2 where step 1 belongs"]);
    scratch.write("run/steps.jsonl", log([first.clone()]).replace("\"loss\"", "\"lost\""));
    scratch.tool("report run").failed(2, &["line 1", "missing field `loss`"]);
    assert!(!scratch.path("report.html").exists());

    scratch.write("run/steps.jsonl", log([first]));
    assert_says(scratch.tool("report run").succeeded().stdout, &["the audit of \"run\" has failed"]);
    let page = page(&scratch, "run");
    assert_says(section(&page, "audit"), &["0 FAILED 1,002 0 2 1 1,000 500"]);
    assert_says(section(&page, "summary"), &["leave out 1 evaluation"]);

    scratch.write("run/run.json", "{\"format\": 2}");
    scratch.tool("report run").failed(2, &["has format 2", "use the version that made the run"]);
}

#[test]
fn the_page_never_takes_the_place_of_a_log() {
    let scratch = Scratch::new();
    ["run", "other"].into_iter().for_each(|run| write_run(&scratch, run, 500, &[(1.0, 1)]));
    let steps = scratch.bytes("run/steps.jsonl");
    for out in ["run/steps.jsonl", "other/../run/error.txt", "other/run.json", "run"] {
        scratch.tool(&format!("report run --out {out}")).failed(2, &[out, "choose another --out"]);
    }
    fs::rename(scratch.path("run/steps.jsonl"), scratch.path("moved")).unwrap();
    std::os::unix::fs::symlink("../moved", scratch.path("run/steps.jsonl")).unwrap();
    scratch.tool("report run --out moved").failed(2, &["one of a run's own files"]);
    scratch.tool("report run --out absent/page.html").failed(2, &["cannot write", "check the path"]);
    scratch.tool("report run --out run/page.html").succeeded();
    assert!(
        scratch.bytes("run/page.html").ends_with(b"</html>\n") && scratch.bytes("run/steps.jsonl") == steps
    );
}
