//! `epochflow inspect` and `epochflow audit`.

use std::fs;

use epochflow::prelude::*;

use crate::processes::Scratch;
use crate::support::*;

#[test]
fn inspect_shows_what_a_run_would_read() {
    let scratch = Scratch::new();
    write_parquet(&scratch.write("data/k=1/a", ""), &numbers(0..1000), 10);
    let shown = scratch.tool("inspect data --shuffle-buffer 50 --head 1 --check").succeeded().stdout;
    let parts = [
        "format: parquet, 1 file",
        "rows: 1000",
        "blocks: 100",
        "k: Int64",
        "--shuffle-buffer 160 would",
        "value=0 | k=1",
        "sum 499500",
    ];
    assert_says(shown, &parts);
    assert_says(scratch.tool("inspect data").succeeded().stdout, &["a uniform shuffle"]);

    scratch.write("odd.csv", "a,\u{1b}[31m\n1,2\nx,3\n4,5\n");
    scratch.tool("inspect odd.csv").failed(2, &["\"odd.csv\", row 1: line 3"]);
    let checked = scratch.tool("inspect odd.csv --check --skip-bad-rows 1").succeeded().stdout;
    assert!(
        checked.contains("bad: \"odd.csv\", row 1")
            && checked.contains("sum 7")
            && !checked.contains('\u{1b}'),
        "{checked}"
    );
}

#[test]
fn audit_gives_each_epochs_verdict_and_a_steps_rows() {
    let scratch = Scratch::new();
    let files = counting_files(&[4, 6], 3);
    let trainer =
        |pipeline: Pipeline| Witness::default().train(pipeline.shuffle_buffer(0).batch(3)).epochs(2);
    let odd = Pipeline::read(files.path()).filter(|samples| Ok(mask(samples, |value| value != 1)));
    run(trainer(odd).max_steps(4).log_samples().out(scratch.path("run")), 2).unwrap();
    let verdicts = scratch.tool("audit run").succeeded().stdout;
    assert_says(
        verdicts,
        &["epoch 0: passed: 10 planned + 0 added - 1 dropped (0 bad) = 9 trained", "epoch 1: not complete"],
    );
    assert_says(
        scratch.tool("audit run --step 1").succeeded().stdout,
        &["position 3: sample 4", "001.parquet\", row 0", "001.parquet\", row 2"],
    );
    scratch.tool("audit run --step 4").failed(2, &["has 4 steps"]);
    scratch.tool("audit nowhere").failed(2, &["holds no run.json"]);

    let samples = scratch.path("run/samples");
    fs::copy(samples.join("step-000000000000.parquet"), samples.join("step-000000000001.parquet")).unwrap();
    let ended = scratch.tool("audit run");
    assert!(ended.status == Some(2) && ended.stdout.contains("000.parquet\", row 0 twice"), "{ended:?}");

    let lossy = Pipeline::read(files.path()).operator(|stream, _| {
        use epochflow::timely::dataflow::operators::vec::Filter;
        stream.filter(|samples| samples.ids() != [3])
    });
    run(trainer(lossy).out(scratch.path("lossy")), 1).unwrap_err();
    let ended = scratch.tool("audit lossy");
    assert!(ended.status == Some(2) && ended.stdout.contains("row 3 was lost"), "{ended:?}");
}
