"""MiniLM on Banking77 beside PyTorch: peak memory, and then the whole job's accuracy. models.py compares the speeds.

It downloads the model. Run nothing else meanwhile.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import pandas as pd

from programs import CHECKOUT, DEADLINE_SECONDS, Programs, measured, rate
from turns import EAGER

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PROGRAMS = Programs().directory
BATCH = 32
STEPS = 50
FLAGS = ["--label", "category", "--batch-size", BATCH, "--lr", 3e-4]


def prepare(folder: Path, banking77: Path, steps: int) -> tuple[Path, Path]:
    """Imports the model, and writes a sample of the training rows for so many steps."""
    model, sample = folder / "model", folder / "sample.csv"
    task = ["--task", "text-classification", "--labels", 77, "--python", sys.executable]
    measured(folder, PROGRAMS / "epochflow", "import", MODEL, *task, "--out", model)
    pd.read_csv(banking77 / "train.csv").sample(steps * BATCH, random_state=0).to_csv(sample, index=False)
    return model, sample


def peak_memory(folder: Path, model: Path, sample: Path) -> None:
    ours = [PROGRAMS / "finetune", "--model", model, *FLAGS, "--train", sample, "--epochs", 1, "-w", 2]
    script = CHECKOUT / "benches/peers/finetune.py"
    theirs = [sys.executable, script, "--model", MODEL, "--train", sample, "--steps", STEPS]
    commands = {
        "epochflow -w 2": [*ours, "--out", folder / "plain"],
        "epochflow -w 2 --micro-batches 4": [*ours, "--micro-batches", 4, "--out", folder / "micro-batches"],
        **{name: [*theirs, *flags] for name, flags in EAGER.items()},
    }
    peaks = {name: measured(folder, *command)[1] for name, command in commands.items()}
    print("| peak memory of a process | MB | × 1 process |\n|---|---|---|")
    for name, peak in peaks.items():
        print(f"| {name} | {peak:,.0f} | {peak / peaks['1 process']:.2f} |", flush=True)


def whole_job(folder: Path, model: Path, banking77: Path) -> None:
    data = ["--train", banking77 / "train.csv", "--test", banking77 / "test.csv"]
    flags = [*FLAGS, "--epochs", 2, "-w", 2, "--micro-batches", 4, "--out", folder / "run"]
    measured(folder, PROGRAMS / "finetune", "--model", model, *data, *flags, seconds=6 * DEADLINE_SECONDS)
    result = json.loads((folder / "run/eval.json").read_text())
    print(f"\nThe whole job: {result}, at {rate(folder):.1f} rows/s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--banking77", type=Path, required=True, help="the folder of train.csv and test.csv")
    parser.add_argument("--no-accuracy", action="store_true", help="leave the whole job out")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, sample = prepare(folder, args.banking77, STEPS)
        peak_memory(folder, model, sample)
        if not args.no_accuracy:
            whole_job(folder, model, args.banking77)


if __name__ == "__main__":
    main()
