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
use crate::processes::{CHECKOUT, Running, Scratch, wait_until};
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
    for path in ["data/pandas.parquet", "data/pandas.parquet?signature=secret", "web/pandas.parquet"] {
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
    for key in ["lake", "lake/k=1"] {
        assert_says(rows_of(server.s3(key)).unwrap_err(), &["\"s3://data/lake\" is a Delta table"]);
    }
}

/// Each start has a disk of its own. The optimizer's file is large enough to go in parts.
#[test]
fn a_run_outlives_its_disk_with_checkpoints_in_a_store() {
    let scratch = Scratch::new();
    let server =
        Server::start(scratch.write("objects/runs/first/notes.txt", "not ours").ancestors().nth(3).unwrap());
    let variables =
        format!("AWS_ENDPOINT=http://{} AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test", server.address);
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
    assert_eq!(crate::resume::checkpoints(&scratch, "c"), crate::resume::checkpoints(&scratch, "a"));
    assert_eq!(
        rows_of(server.s3("runs/first/notes.txt").csv(epochflow::data::Csv::new().header(false)))
            .unwrap()
            .len(),
        1
    );
}
