//! A real S3 server on loopback, which fails or cuts short every third request.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use epochflow::callbacks::{Callback, Run};
use epochflow::prelude::*;
use serde_json::Value;

use crate::formats::{FILES, by_label, digits, expected};
use crate::processes::{CHECKOUT, Running, Scratch, is_copy_with, wait_until};
use crate::resume::{assert_same_run, checkpoints};
use crate::support::*;

struct Server {
    address: String,
    _running: Running,
}

impl Server {
    fn start(folder: &Path) -> Self {
        let scratch = Scratch::new();
        let checkout = Path::new(CHECKOUT);
        let mut command = Command::new(checkout.join(".venv/bin/python"));
        let mut _running = Running::start(
            command.arg(checkout.join("tests/object_server.py")).arg(folder).arg(scratch.path("port")),
        );
        let port = || fs::read_to_string(scratch.path("port")).unwrap_or_default();
        wait_until(|| port().ends_with('\n') || _running.child.try_wait().unwrap().is_some());
        if port().is_empty() {
            panic!("{:?}", _running.wait());
        }
        Self { address: format!("127.0.0.1:{}", port().trim()), _running }
    }

    fn variables(&self) -> String {
        format!("AWS_ENDPOINT=http://{} AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test", self.address)
    }

    fn s3(&self, key: &str) -> Source {
        let options = [
            ("aws_endpoint", &format!("http://{}", self.address)[..]),
            ("aws_access_key_id", "test"),
            ("aws_secret_access_key", "test"),
        ];
        options.into_iter().fold(Source::from(format!("s3://data/{key}")), |source, (key, value)| {
            source.store_option(key, value)
        })
    }
}

fn ask(address: &str, path: &str) -> Value {
    let mut socket = TcpStream::connect(address).unwrap();
    let mut answer = String::new();
    socket
        .set_read_timeout(Some(DEADLINE))
        .and_then(|()| write!(socket, "GET {path} HTTP/1.0\r\n\r\n"))
        .unwrap();
    socket.read_to_string(&mut answer).unwrap();
    serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap()
}

#[test]
fn every_format_is_read_through_pages_errors_and_cuts() {
    let server = Server::start(&fixture(""));
    for name in FILES {
        assert_eq!(digits(name, server.s3(name)).unwrap(), expected(0..23), "{name}");
    }
    for marker in ["spark|v1.0|", "spark|label=0|", "spark|"] {
        ask(&server.address, &format!("/mark/{marker}"));
    }
    for name in ["spark", "spark/", "spark/label=*/*.parquet", "folders"] {
        assert_eq!(digits("", server.s3(name)).unwrap(), expected(by_label()), "{name}");
    }
    assert_eq!(rows_of(server.s3("spark-csv")).unwrap(), rows_of(fixture("spark-csv")).unwrap());
    // Google's XML interface has the same requests for reading.
    let google = Source::from("gs://data/pandas.feather")
        .store_option("google_base_url", &format!("http://{}", server.address));
    assert_eq!(
        digits("", google.store_option("google_skip_signature", "true").store_option("bearer_token", "test"))
            .unwrap(),
        expected(0..23)
    );
    for path in [
        "data/pandas.parquet",
        "data/pandas.parquet?signature=secret",
        "web/pandas.parquet",
        "web/a%2Fb/pandas.parquet",
    ] {
        assert_eq!(
            digits("", format!("http://{}/{path}", server.address).into()).unwrap(),
            expected(0..23),
            "{path}"
        );
    }
    let counts = ask(&server.address, "/counts");
    assert!(
        ["pages", "ranges", "errors", "cuts"].iter().all(|name| counts[name].as_u64().unwrap() > 3),
        "{counts}"
    );

    assert_says(rows_of(server.s3("absent")).unwrap_err(), &["s3://data/absent", "holds no data files"]);
    ask(&server.address, "/mark/odd||part.csv");
    let error = rows_of(server.s3("odd/")).unwrap_err();
    assert!(error.exit_status() == 2 && error.to_string().contains("odd//part.csv"), "{error}");
    let error = rows_of(format!("http://{}/data/absent?signature=secret", server.address)).unwrap_err();
    assert!(error.exit_status() == 2 && !error.to_string().contains("secret"), "{error}");
}

#[test]
fn only_wanted_columns_are_fetched_and_an_object_that_changes_ends_the_run() {
    let scratch = Scratch::new();
    let noise = |seed: i64| {
        numbers((0..300_000).map(|row: i64| (row + seed).wrapping_mul(0x5851_F42D_4C95_7F2D)))
            .column(0)
            .clone()
    };
    for (name, seed) in [("a.parquet", 0), ("b.parquet", 1)] {
        let columns = [
            ("value", numbers((0..300_000).map(|row| row % 9)).column(0).clone()),
            ("noise", noise(seed)),
            ("more", noise(seed + 2)),
        ];
        write_parquet(&scratch.path(name), &table(columns), 50_000);
    }
    scratch.write("lake/_delta_log/0.json", "{}");
    scratch.write("lake/k=1/part.csv", "a\n1\n");
    let server = Server::start(&scratch.path(""));
    let trainer = || {
        Witness::default().train(
            Pipeline::read(server.s3("a.parquet").columns(["value"]).cache_bytes(0))
                .shuffle_buffer(50_000)
                .batch(50_000),
        )
    };
    assert_eq!(run(trainer(), 2).unwrap().epochs[0].rows, 300_000);
    assert!(
        ask(&server.address, "/counts")["bytes"].as_u64().unwrap()
            < fs::metadata(scratch.path("a.parquet")).unwrap().len() / 5
    );

    struct Replace(String);
    impl Callback for Replace {
        fn on_start(&mut self, _: &mut Run) -> Result<()> {
            ask(&self.0, "/replace/a.parquet/b.parquet");
            Ok(())
        }
    }
    assert_says(
        run(trainer().epochs(3).callback(Replace(server.address.clone())), 2).unwrap_err(),
        &["s3://data/a.parquet", "changed during the run"],
    );
    for key in ["lake/*/*.csv", "lake/k=1"] {
        assert_says(rows_of(server.s3(key)).unwrap_err(), &["\"s3://data/lake\" is a Delta table"]);
    }
}

#[test]
#[cfg(feature = "all-formats")]
fn tables_and_their_records_are_read_from_a_bucket_as_from_a_disk() {
    let server = Server::start(&fixture("tables"));
    for key in [
        "delta",
        "delta@v1",
        "delta-mapped",
        "rows.avro",
        "shard.tar",
        "river-2.zarr",
        "arrays.zarr",
        "saved/train/*.arrow",
        "stream",
    ] {
        assert_eq!(rows_of(server.s3(key)).unwrap(), rows_of(fixture("tables").join(key)).unwrap(), "{key}");
    }
}

/// Each start has a disk of its own. The optimizer's file is large enough to go in parts.
#[test]
fn a_run_outlives_its_disk_with_checkpoints_in_a_store() {
    let scratch = Scratch::new();
    let server =
        Server::start(scratch.write("objects/runs/first/notes.txt", "not ours").ancestors().nth(3).unwrap());
    let variables = server.variables();
    let common = "--steps 9 --batch-size 24 --micro-batches 2 --log-samples --checkpoint-every 2";
    let train = |flags: &str| {
        scratch
            .start_with(&variables, &format!("{common} --checkpoint-store s3://data/runs/first {flags}"))
            .wait()
    };
    scratch.train(1, &format!("{common} --out whole"));
    train("--max-steps 3 --out a").succeeded();
    train("--out b").failed(2, &["--checkpoint-store", "holds a run already"]);
    assert_says(train("--max-steps 7 --resume -w 2 --out b").succeeded().stderr, &["resuming after 3 steps"]);
    assert_says(train("--resume --out a").succeeded().stderr, &["resuming after 7 steps"]);
    assert!(
        ["model.safetensors", "steps.jsonl"]
            .iter()
            .all(|name| scratch.bytes(&format!("a/{name}")) == scratch.bytes(&format!("whole/{name}")))
    );
    assert_eq!(scratch.samples("a"), scratch.samples("whole"));
    train("--resume --out whole").failed(2, &["holds another run than"]);
    train("--resume --out c").succeeded();
    assert_eq!(checkpoints(&scratch, "c"), checkpoints(&scratch, "a"));
    assert_eq!(
        rows_of(server.s3("runs/first/notes.txt").csv(epochflow::data::Csv::new().header(false)))
            .unwrap()
            .len(),
        1
    );
}

fn saving(scratch: &Scratch, server: &Server, flags: &str) -> Running {
    let common = "--steps 9 --batch-size 24 --micro-batches 2 --log-samples --checkpoint-every 2 --resume";
    scratch.start_with(&server.variables(), &format!("{common} {flags}"))
}

#[test]
fn damage_on_the_disk_is_mended_from_the_store_and_never_reaches_it() {
    let scratch = Scratch::new();
    let server = Server::start(scratch.write("objects/empty", "").parent().unwrap());
    let train = |flags: &str| {
        saving(&scratch, &server, &format!("--checkpoint-store s3://data/run {flags}")).wait().succeeded()
    };
    let cut = |name: &str| scratch.write(name, &scratch.bytes(name)[..40]);
    let cut_checkpoint = |name: &String| cut(&format!("run/checkpoints/{name}/weights.safetensors"));
    saving(&scratch, &server, "--out whole").wait().succeeded();
    train("--max-steps 2 --out run");
    train("--max-steps 3 --out run");

    cut_checkpoint(&checkpoints(&scratch, "run")[0]);
    cut("run/steps.jsonl");
    cut("run/samples/step-000000000000.parquet");
    let fetched =
        ["step-000000000002\" is damaged", "steps.jsonl\" is damaged, so it is fetched", "resuming after 3"];
    assert_says(train("--max-steps 5 --out run").stderr, &fetched);

    checkpoints(&scratch, "run").iter().for_each(|name| drop(cut_checkpoint(name)));
    assert_says(train("--out run").stderr, &["fetched from the store", "resuming after 5"]);
    assert_same_run(&scratch, "run");
    assert!(!train("--out elsewhere").stderr.contains("damaged"));
    assert_same_run(&scratch, "elsewhere");
}

/// The three wait side by side.
#[test]
fn an_outage_of_thirty_seconds_in_a_read_or_an_upload_and_a_slow_download_are_waited_out() {
    let scratch = Scratch::new();
    let data = fs::read(Path::new(CHECKOUT).join("pipelines/data/fashion-mnist.parquet")).unwrap();
    scratch.write("objects/images.parquet", data);
    scratch.write("objects/slow.csv", "a\n1\n2\n3\n4\n5\n6\n7\n8\n9\n10\n11\n");
    let [reads, uploads] = [(); 2].map(|()| Server::start(&scratch.path("objects")));
    ask(&uploads.address, "/away/PUT/partNumber=2/1");
    let uploading = saving(
        &scratch,
        &uploads,
        "--train objects/images.parquet --checkpoint-store s3://data/run --out uploaded",
    );

    // Opening the file is over by the first step.
    let flags = "--train s3://data/images.parquet --cache-mb 0 --shuffle-buffer 100 --prefetch 0 --epochs 7 --batch-size 2000 --log-samples";
    let reading =
        scratch.start_with(&reads.variables(), &format!("{flags} --threads-per-worker 1 --out read"));
    scratch.wait_for_a_step("read");
    ask(&reads.address, "/away/GET/images.parquet/1");
    let web = Server::start(&scratch.path("objects"));
    assert_eq!(rows_of(format!("http://{}/web/slow/slow.csv", web.address)).unwrap().len(), 11);
    reading.wait().succeeded();
    uploading.wait().succeeded();
    assert!([&reads, &uploads].iter().all(|server| ask(&server.address, "/counts")["outages"] == 1));

    scratch
        .start_with(&reads.variables(), &format!("{flags} --threads-per-worker 1 --out whole"))
        .wait()
        .succeeded();
    assert_same_run(&scratch, "read");
    fs::remove_dir_all(scratch.path("whole")).unwrap();
    saving(&scratch, &uploads, "--train objects/images.parquet --out whole").wait().succeeded();
    assert_same_run(&scratch, "uploaded");
    let fetching = saving(
        &scratch,
        &uploads,
        "--train objects/images.parquet --checkpoint-store s3://data/run --out fetched",
    );
    assert_says(fetching.wait().succeeded().stderr, &["had already finished"]);
    assert_same_run(&scratch, "fetched");
}

#[test]
fn a_wrong_address_and_missing_credentials_are_named_without_a_long_wait() {
    let scratch = Scratch::new();
    let closed = format!("http://{}", free_addresses(1)[0]);
    let read = |variables: &str| {
        scratch.start_with(
            &format!("AWS_ENDPOINT={closed} AWS_METADATA_ENDPOINT={closed} {variables}"),
            "--train s3://data/a",
        )
    };
    let [keyless, public] = ["", "AWS_SKIP_SIGNATURE=true"].map(read);
    keyless.wait().failed(2, &["no credentials", "AWS_SKIP_SIGNATURE=true"]);
    public.wait().failed(1, &["check its address", "retry_timeout: 3s"]);
}

#[test]
fn a_start_that_was_taken_over_spoils_nothing_and_a_damaged_log_displaces_no_whole_one() {
    let scratch = Scratch::new();
    let server = Server::start(scratch.write("objects/empty", "").parent().unwrap());
    let store = "--checkpoint-store s3://data/run";
    let start = |flags: &str| saving(&scratch, &server, &flags.replace("STORE", store));
    start("STORE --max-steps 2 --out old").wait().succeeded();
    ask(&server.address, "/hold/optimizer");
    let old = start("STORE --max-steps 4 --out old");
    wait_until(|| ask(&server.address, "/counts")["held"] == 1);
    old.signal("STOP");
    ask(&server.address, "/release");
    start("STORE --max-steps 4 --lr 0.01 --out new").wait().succeeded();
    old.signal("CONT");
    let ended = old.wait();
    assert!(ended.status == Some(2) && ended.stderr.contains("taken it over"), "{ended:?}");
    let fetched = start("STORE --max-steps 4 --out fetched").wait().succeeded();
    assert!(!fetched.stderr.contains("damaged"), "{fetched:?}");
    assert!(scratch.bytes("fetched/model.safetensors") == scratch.bytes("new/model.safetensors"));

    let whole = scratch.bytes("new/steps.jsonl");
    scratch.write("new/steps.jsonl", &whole[..200]);
    start("--max-steps 6 --out new").wait().succeeded();
    assert_says(
        start("STORE --max-steps 6 --out new").wait().succeeded().stderr,
        &["kept there as replaced/"],
    );
    let kept = server.s3("run/replaced/*steps.jsonl").columns(["step"]);
    assert_eq!(rows_of(kept).unwrap(), ["0", "1", "2", "3"]);
}

#[test]
fn a_store_of_format_1_resumes_and_goes_on_in_format_2() {
    // The store's address and keys can only come from the environment.
    let server =
        std::env::var_os("EPOCHFLOW_TEST_COPY").is_none().then(|| Server::start(&fixture("format-1")));
    let variables = server.as_ref().map(Server::variables).unwrap_or_default();
    let variables = variables.split_whitespace().flat_map(|word| word.split_once('='));
    if is_copy_with(&variables.map(|(name, value)| (name, Path::new(value))).collect::<Vec<_>>()) {
        let scratch = Scratch::new();
        let expected = Tensor::read_safetensors(fixture("format-1/whole/model.safetensors")).unwrap();
        for (out, epochs) in [("first", 2), ("second", 0)] {
            let trainer = crate::compatibility::trainer(&fixture("format-1/data"));
            let report =
                run(trainer.checkpoint_store("s3://data/stopped").out(scratch.path(out)), 2).unwrap();
            assert!(
                report.epochs.len() == epochs && !report.warnings.concat().contains("damaged"),
                "{report:?}"
            );
            assert_eq!(scratch.samples(out), scratch.samples(fixture("format-1/whole").to_str().unwrap()));
            let found = report.weights.tensors().unwrap();
            expected.iter().for_each(|(name, tensor)| assert_close(&found[name], tensor, 1e-4, name));
        }
    }
}
