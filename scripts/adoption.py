"""Adopts epochflow as a new user would, outside the checkout: from a git URL, and from `cargo package`'s output.

Each time it makes a crate with the installed `epochflow new` and runs that. Then it puts in the pipeline of
adoption.rs, trains on two processes, kills one, resumes on three workers, and loads the model in PyTorch. It does the
same with the Hugging Face starter and a model that it downloads, and loads that in transformers. The texts are
generated. The git URL has only what is committed.
The first build takes about ten minutes, and is kept in --work.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq
import torch
import transformers
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "benches"))

from clusters import CHECKOUT, DEADLINE_SECONDS, check, check_same, steps, wait_until
from programs import Programs

BUILD_SECONDS = 3600
WORDS = ["the", "a", "river", "stone", "runs", "sleeps", "under", "über", "quiet", "bright", "counts", "every", "once"]
EPOCHS = 3
# No other test uses this model.
MODEL = "intfloat/e5-small-v2"


def shell(directory: Path, *command: object) -> None:
    print(f"$ {' '.join(map(str, command))}", flush=True)
    subprocess.run(list(map(str, command)), cwd=directory, check=True, timeout=BUILD_SECONDS)


def write_texts(path: Path, count: int, rng: random.Random) -> list[str]:
    texts = [" ".join(rng.choices(WORDS, k=rng.choice([1, 2, 3, 6, 14]))) for _ in range(count)]
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def score_in_pytorch(model: Path, texts: list[str]) -> dict[str, float]:
    """Scores one text at a time, so that there is no padding."""
    embedding = torch.nn.Embedding(256, 16)
    lstm = torch.nn.LSTM(16, 48)
    output = torch.nn.Linear(48, 256)
    torch.nn.ModuleDict({"embedding": embedding, "lstm": lstm, "output": output}).load_state_dict(load_file(model))
    with torch.no_grad():
        logits = torch.cat([output(lstm(embedding(torch.tensor([0, *text.encode()[:-1]])))[0]) for text in texts])
    tokens = torch.tensor(list("".join(texts).encode()))
    loss = torch.nn.functional.cross_entropy(logits, tokens)
    right = logits.argmax(1) == tokens
    return {"rows": len(texts), "loss": loss.item(), "accuracy": right.double().mean().item()}


def kill_and_resume(programs: Programs, crate: Path, flags: Sequence[object]) -> Path:
    """Returns the directory of the killed run, which has ended with the files of a run that was not."""
    flags = [*flags, "--resume", "--checkpoint-every", 7]
    whole = crate / "whole/run"
    run = crate / "killed/run"
    whole.parent.mkdir()
    run.parent.mkdir()
    programs.train(whole.parent, 1, *flags, program=crate.name)
    with programs.start(run.parent, 2, crate.name, *flags) as (first, second):
        wait_until(lambda: steps(run) >= steps(whole) // 2 or first.poll() is not None, "it trains")
        second.kill()
        check("process 1" in first.communicate(timeout=DEADLINE_SECONDS)[1], "the survivor names the dead process")
    check(first.returncode == 1 and steps(run) < steps(whole), "the kill ended the run")
    print(f"Killed after {steps(run)} of {steps(whole)} steps.")
    programs.train(run.parent, 1, *flags, "-w", 3, program=crate.name)
    check_same(run, whole, "eval.json")
    return run


def fine_tune(programs: Programs, crate: Path) -> None:
    rows = [json.loads(line) for line in (crate / "data/topics.jsonl").read_text().splitlines()]
    held_out = rows[:50]
    (crate / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held_out))
    flags = ["--model", crate / "model", "--deduplicate", "--test", crate / "test.jsonl", "--log-samples"]
    run = kill_and_resume(programs, crate, flags)
    check_same(run, crate / "whole/run", "pretrained/model.safetensors")
    log = pq.read_table(run / "samples").to_pylist()
    for epoch in {row["epoch"] for row in log}:
        texts = [rows[row["sample_id"]]["text"] for row in log if row["epoch"] == epoch]
        check(len(texts) == len(set(texts)), f"epoch {epoch} trained no text twice")
    check(len({row["text"] for row in rows}) < len(rows), "the data has repeats")

    classify = transformers.pipeline("text-classification", str(run / "pretrained"), top_k=None)
    scores = [{one["label"]: one["score"] for one in classify([row["text"]])[0]}[row["label"]] for row in held_out]
    theirs = -torch.tensor(scores).log().mean().item()
    ours = json.loads((run / "eval.json").read_text())
    print(f"loss: {ours['loss']:.7g} in eval.json, {theirs:.7g} in transformers")
    check(abs(ours["loss"] - theirs) < 1e-4 and ours["accuracy"] > 0.9, "they agree, and the model has learnt")


def train_language_model(programs: Programs, crate: Path) -> None:
    rng = random.Random(0)
    texts = [text for at, n in enumerate([3000, 7, 1500]) for text in write_texts(crate / f"texts/{at}.jsonl", n, rng)]
    held_out = write_texts(crate / "held-out.jsonl", 300, rng)
    flags = ["--train", crate / "texts", "--eval", crate / "held-out.jsonl", "--micro-batches", 4, "--log-samples"]
    run = kill_and_resume(programs, crate, flags)

    log = pq.read_table(run / "samples").to_pylist()
    firsts = sorted(texts.index(text) for text in set(texts))
    for epoch in range(EPOCHS):
        trained = sorted(row["sample_id"] for row in log if row["epoch"] == epoch)
        check(trained == firsts, f"epoch {epoch} trained each distinct text once")
    ours = json.loads((run / "eval.json").read_text())
    for name, theirs in score_in_pytorch(run / "model.safetensors", sorted(set(held_out))).items():
        print(f"{name}: {ours[name]:.7g} in eval.json, {theirs:.7g} in PyTorch")
        check(abs(ours[name] - theirs) < (1e-3 if name == "accuracy" else 1e-5), "they agree")
    check(ours["loss"] < 1, "the model has learnt the words")


def new_crate(work: Path, *flags: object) -> Path:
    crate = work / "adoption-trial"
    # A crate takes over the build of the one before, so that at most epochflow is compiled again.
    if (crate / "target").exists():
        (crate / "target").rename(work / "target")
    shutil.rmtree(crate, ignore_errors=True)
    shell(work, "prefix/bin/epochflow", "new", crate.name, *flags)
    if (work / "target").exists():
        (work / "target").rename(crate / "target")
    return crate


def adopt(work: Path, *source: object) -> None:
    epochflow = work / "prefix/bin/epochflow"
    crate = new_crate(work, *source)
    programs = Programs(crate / "target/release")
    shell(crate, epochflow, "doctor")
    shell(crate, "cargo", "run", "--release", "--", "-w", 2, "--out", "runs/first")
    check(json.loads((crate / "runs/first/eval.json").read_text())["accuracy"] > 0.9, "the starter learns")

    shutil.copyfile(CHECKOUT / "scripts/adoption.rs", crate / "src/main.rs")
    shell(crate, "cargo", "build", "--release")
    train_language_model(programs, crate)
    shell(crate, epochflow, "audit", "killed/run")

    new_crate(work, *source, "--template", "hugging-face")
    task = ["--task", "text-classification", "--labels", 3, "--python", sys.executable]
    shell(crate, epochflow, "import", MODEL, *task, "--out", "model")
    shell(crate, "cargo", "build", "--release")
    fine_tune(programs, crate)
    shell(crate, epochflow, "audit", "killed/run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path.home() / ".cache/epochflow/adoption", help="its directory")
    work = parser.parse_args().work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    for name in ["LIBTORCH", "LD_LIBRARY_PATH", "CARGO_TARGET_DIR"]:
        os.environ.pop(name, None)

    shell(CHECKOUT, "make", "install", f"PREFIX={work / 'prefix'}")
    shell(work, "env", "-i", "prefix/bin/autoencoder", "-w", 2, "--epochs", 1)
    # Building the packages is the second crate's job.
    packages = work / "packages"
    shutil.rmtree(packages, ignore_errors=True)
    shell(
        CHECKOUT,
        "cargo",
        "package",
        "--workspace",
        "--no-verify",
        "--allow-dirty",
        "--locked",
        "--target-dir",
        packages,
    )
    for package in (packages / "package").glob("*.crate"):
        shell(packages, "tar", "--extract", "--touch", "--file", package)
    (root,) = packages.glob("epochflow-[0-9]*")

    adopt(work, "--git", CHECKOUT.as_uri())
    adopt(work, "--path", root)
    print("All checks passed.")


if __name__ == "__main__":
    main()
