//! `epochflow new` and `epochflow doctor`. `scripts/adoption.py` builds and runs such a crate, which takes minutes.

use std::fs;
use std::path::Path;
use std::process::Command;

use clap::{Arg, Args};
use epochflow::{Flags, Source};

use crate::processes::{CHECKOUT, Ended, Running, Scratch, in_processes};
use crate::support::{assert_says, rows_of};

const EPOCHFLOW: &str = concat!(env!("PROGRAMS"), "/epochflow");

/// With only these variables, and those that find cargo.
fn doctor(directory: &Path, arguments: &str, variables: &[(&str, &Path)]) -> Ended {
    let kept = std::env::vars()
        .filter(|(name, _)| ["PATH", "HOME"].contains(&&name[..]) || name.starts_with("RUSTUP"));
    let mut command = Command::new(EPOCHFLOW);
    command.env_clear().envs(kept).envs(variables.iter().copied()).current_dir(directory);
    Running::start(command.arg("doctor").args(arguments.split_whitespace())).wait()
}

#[track_caller]
fn assert_broken(ended: Ended, parts: &[&str]) {
    assert_eq!(ended.status, Some(2), "{ended:?}");
    assert_says(ended.stdout.lines().find(|line| line.starts_with("BROKEN")).unwrap(), parts);
}

#[test]
fn a_new_crate_names_its_source_and_has_libtorch() {
    let scratch = Scratch::new();
    scratch.write("a%repository/.git/HEAD", "");
    let source = |name: &str, flags: &str| {
        scratch.tool(&format!("new deep/{name} {flags}")).succeeded();
        let manifest: toml::Table =
            String::from_utf8(scratch.bytes(&format!("deep/{name}/Cargo.toml"))).unwrap().parse().unwrap();
        assert_eq!(manifest["package"]["name"].as_str(), Some(name));
        manifest["dependencies"]["epochflow"].clone()
    };
    assert_eq!(source("plain", "")["path"].as_str(), fs::canonicalize(CHECKOUT).unwrap().to_str());
    let url = r#"https://example.com/a"b\c.git"#;
    assert_eq!(source("remote", &format!("--git {url}"))["git"].as_str(), Some(url));
    assert_says(
        source("local", "--git a%repository")["git"].as_str().unwrap(),
        &["file:///", "/a%25repository"],
    );

    assert_says(scratch.tool("inspect deep/plain/data").succeeded().stdout, &["3000", "label"]);
    let inside = scratch.path("deep/plain");
    assert_says(doctor(&inside, "--device cpu", &[]).succeeded().stdout, &[".cargo/config.toml"]);
    fs::remove_file(inside.join("build.rs")).unwrap();
    assert_broken(doctor(&inside, "--device cpu", &[]), &["build script", "copy build.rs"]);
    fs::remove_file(inside.join(".libtorch")).unwrap();
    assert_broken(
        doctor(&inside, "--device cpu", &[]),
        &["plain/.libtorch", "does not exist", "make it a link to"],
    );
}

#[test]
fn a_crate_from_unpacked_packages_patches_in_each_one_that_it_needs() {
    let scratch = Scratch::new();
    let package = |name: &str, needed: &str| {
        let manifest = format!("[package]\nname = '{name}'\n[dependencies.{needed}]\nversion = '=0.1.0'\n");
        scratch.write(&format!("{name}-0.1.0/Cargo.toml"), manifest);
    };
    package("epochflow", "epochflow-upper");
    package("epochflow-upper", "epochflow-lower");
    scratch.tool("new mine --path epochflow-0.1.0").failed(2, &["needs epochflow-lower", "side by side"]);

    package("epochflow-lower", "serde");
    scratch.tool("new mine --path epochflow-0.1.0").succeeded();
    let manifest: toml::Table = String::from_utf8(scratch.bytes("mine/Cargo.toml")).unwrap().parse().unwrap();
    let patches = manifest["patch"]["crates-io"].as_table().unwrap();
    assert_eq!(patches.keys().collect::<Vec<_>>(), ["epochflow-lower", "epochflow-upper"]);
    for (name, patch) in patches {
        let directory = fs::canonicalize(scratch.path(&format!("{name}-0.1.0"))).unwrap();
        assert_eq!(patch["path"].as_str(), directory.to_str());
    }
}

#[test]
fn new_refuses_without_writing() {
    let scratch = Scratch::new();
    scratch.write("mine/src/main.rs", "my work");
    scratch.tool("new mine").failed(2, &["\"mine\" exists"]);
    assert_eq!(scratch.bytes("mine/src/main.rs"), b"my work");
    for (arguments, message) in [
        ("9lives", "start with a letter"),
        ("a\"b", "no name for a crate"),
        ("epochflow", "is taken"),
        ("fine --git git@example.com:a/b", "ssh://"),
        ("fine --git mine", "no repository"),
        ("fine --path mine", "source is not in"),
    ] {
        scratch.tool(&format!("new {arguments}")).failed(2, &[message]);
    }
    assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 1);
}

#[test]
fn the_doctor_explains_a_libtorch_that_does_not_load() {
    let scratch = Scratch::new();
    let with = |name, path: &str| doctor(&scratch.path(""), "--device cpu", &[(name, &scratch.path(path))]);
    assert_says(with("LD_LIBRARY_PATH", "nothing").succeeded().stdout, &["loads and multiplies"]);

    scratch.write("other/libstdc++.so.6", "cut short");
    assert_broken(with("LD_LIBRARY_PATH", "other"), &["libstdc++", "other\" off LD_LIBRARY_PATH"]);

    scratch.write("torch/lib/libtorch_cpu.so", "cut short");
    assert_broken(
        with("LD_LIBRARY_PATH", "torch/lib"),
        &["libtorch for runs", "too short", "off LD_LIBRARY_PATH"],
    );
    assert_broken(with("LIBTORCH", "torch"), &["the variable LIBTORCH", "has no lib/libc10.so"]);

    ["torch/lib/libc10.so", "torch/include/ATen/ATen.h"]
        .into_iter()
        .for_each(|name| drop(scratch.write(name, "")));
    scratch.write("torch/version.py", "__all__ = ['__version__']\n__version__ = '2.4.1+cu121'\n");
    assert_broken(with("LD_LIBRARY_PATH", "torch/lib"), &["\"2.4.1+cu121\", not 2.11.0"]);
    assert_broken(with("LIBTORCH", "torch"), &["\"2.4.1+cu121\", not 2.11.0", "unset it"]);
}

#[test]
fn the_doctor_explains_cuda() {
    let (scratch, simulation) = (Scratch::new(), crate::gpu::libraries());
    let with = |name, value: &str| {
        doctor(
            &scratch.path(""),
            "--device cuda",
            &[("LD_LIBRARY_PATH", &simulation), (name, Path::new(value))],
        )
    };
    assert_says(with("SIMULATED_GPUS", "2").succeeded().stdout, &["GPU 1: multiplies", "NCCL: sums"]);
    assert_broken(with("SIMULATED_GPUS", "0"), &["finds no GPU", "nvidia-smi"]);
    scratch.write("broken/libcuda.so.1", "");
    assert_broken(with("LD_LIBRARY_PATH", "broken"), &["driver is not there"]);

    let mut old = Command::new(concat!(env!("PROGRAMS"), "/epochflow-tools"));
    old.args(["probe", "cuda", "13"]).env("LD_LIBRARY_PATH", &simulation).env("SIMULATED_DRIVER", "12040");
    Running::start(&mut old).wait().failed(2, &["for CUDA 12.4", "needs 13", "update the driver"]);
}

#[test]
fn help_on_a_subcommand_has_its_flags() {
    let scratch = Scratch::new();
    assert_says(scratch.tool("help launch").succeeded().stdout, &["--max-restarts"]);
    assert_says(scratch.tool("help new").succeeded().stdout, &["--git"]);
}

#[test]
fn a_programs_own_flag_may_not_shadow_a_shared_one() {
    let own = [
        (Arg::new("layers").short('n'), "-n twice"),
        (Arg::new("column").long("text"), "--text twice"),
        (Arg::new("loaders").long("workers"), "--workers twice"),
        (Arg::new("epochs").long("passes"), "a field called epochs twice"),
    ];
    let ended = in_processes(own.len(), 1, |cluster| {
        let (flag, program) = (own[cluster.process_index()].0.clone(), clap::Command::new("program"));
        match cluster.process_index() % 2 {
            0 => Flags::augment_args(program.arg(flag)),
            _ => Flags::augment_args(program).arg(flag),
        }
        .get_matches_from(["program"]);
        Ok(())
    });
    ended.into_iter().zip(own).for_each(|(ended, (_, message))| ended.failed(2, &[message]));
}

#[test]
fn each_starter_learns_its_generated_data_and_the_classifiers_predict() {
    let scratch = Scratch::new();
    let run = |template: &str, example: &str, flags: &str| {
        let program = Path::new(EPOCHFLOW).with_file_name("examples").join(example);
        scratch.run(program.to_str().unwrap(), 1, &format!("-w 2 --out {template}/run {flags}")).succeeded();
    };
    let trained = |template: &str, example: &str, flags: &str| {
        scratch.tool(&format!("new {template} --template {template}")).succeeded();
        let source = fs::read(Path::new(CHECKOUT).join(format!("examples/{example}.rs"))).unwrap();
        assert!(scratch.bytes(&format!("{template}/src/main.rs")) == source);
        run(template, example, &format!("--train {template}/data {flags}"));
        scratch.json(&format!("{template}/run/eval.json"))
    };
    assert!(trained("table", "starter", "--hidden 48")["accuracy"].as_f64().unwrap() > 0.9);
    assert!(trained("images", "starter_images", "")["accuracy"].as_f64().unwrap() > 0.9);
    assert!(trained("text", "starter_text", "")["perplexity"].as_f64().unwrap() < 2.0);

    let predicted = |template: &str, example: &str, flags: &str| {
        run(template, example, &format!("--predict {flags}"));
        rows_of(Source::files([scratch.path(template).join("run/predictions")]).columns(["prediction"]))
            .unwrap()
    };
    // These points lie on the three spirals at a radius of 0.6, and have no labels.
    scratch.write("points.csv", "x,y\n-0.594,0.085\n0.227,-0.555\n0.365,0.476\n");
    assert_eq!(predicted("table", "starter", "--hidden 48 --eval points.csv"), ["0", "1", "2"]);
    let rings = predicted("images", "starter_images", "--eval images/data/ring");
    assert_eq!(rings.len(), 200);
    assert!(rings.iter().filter(|name| *name == "ring").count() > 180);
}
