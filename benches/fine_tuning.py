"""MiniLM on Banking77 beside PyTorch: speed and peak memory in turns, and then the whole job's accuracy.

It downloads the model. Run nothing else meanwhile.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from programs import CHECKOUT, DEADLINE_SECONDS, Programs, measured, rate
from turns import compare

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PROGRAMS = Programs().directory
BATCH = 32
FLAGS = ["--label", "category", "--batch-size", BATCH, "--lr", 3e-4]


def prepare(folder: Path, banking77: Path, steps: int) -> tuple[Path, Path]:
    """Imports the model, and writes a sample of the training rows for so many steps."""
    model, sample = folder / "model", folder / "sample.csv"
    task = ["--task", "text-classification", "--labels", 77, "--python", sys.executable]
    measured(folder, PROGRAMS / "epochflow", "import", MODEL, *task, "--out", model)
    pd.read_csv(banking77 / "train.csv").sample(steps * BATCH, random_state=0).to_csv(sample, index=False)
    return model, sample


def finetune(model: Path, folder: Path, *flags: object) -> tuple[float, float]:
    shared = ["--model", model, *FLAGS, "--out", folder / "run"]
    _, peak = measured(folder, PROGRAMS / "finetune", *shared, *flags, seconds=6 * DEADLINE_SECONDS)
    return rate(folder), peak


def in_turns(model: Path, sample: Path, steps: int, rounds: int) -> None:
    def ours(*flags: object) -> Callable[[Path], tuple[float, float]]:
        return lambda folder: finetune(model, folder, "--train", sample, "--epochs", 1, *flags)

    def peer(*flags: object) -> Callable[[Path], tuple[float, float]]:
        def entrant(folder: Path) -> tuple[float, float]:
            script = [sys.executable, CHECKOUT / "benches/peers/finetune.py", "--model", MODEL, "--train", sample]
            output, peak = measured(folder, *script, "--steps", steps, *flags)
            return json.loads(output)["rows_per_s"], peak

        return entrant

    entrants = {
        "epochflow -w 2": ours("-w", 2),
        "DDP": peer(),
        "epochflow -w 2 --micro-batches 4": ours("-w", 2, "--micro-batches", 4),
        "1 process": peer("--processes", 1, "--threads", 2),
    }
    peaks: dict[str, list[float]] = {name: [] for name in entrants}

    def timed(name: str) -> Callable[[], float]:
        def entrant() -> float:
            with tempfile.TemporaryDirectory() as folder:
                rows_per_s, peak = entrants[name](Path(folder))
            peaks[name].append(peak)
            return rows_per_s

        return entrant

    compare("MiniLM", {name: timed(name) for name in entrants}, ["DDP", "1 process"], rounds)
    print("| peak memory of a process | median MB | × 1 process |\n|---|---|---|")
    for name, found in peaks.items():
        median = statistics.median(found)
        print(f"| {name} | {median:,.0f} | {median / statistics.median(peaks['1 process']):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--banking77", type=Path, required=True, help="the folder of train.csv and test.csv")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--no-accuracy", action="store_true", help="leave the whole job out")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, sample = prepare(folder, args.banking77, args.steps)
        if args.rounds > 0:
            in_turns(model, sample, args.steps, args.rounds)
        if not args.no_accuracy:
            flags = [
                "--train",
                args.banking77 / "train.csv",
                "--test",
                args.banking77 / "test.csv",
                "--epochs",
                2,
                "-w",
                2,
            ]
            rows_per_s, peak = finetune(model, folder, *flags)
            result = json.loads((folder / "run/eval.json").read_text())
            print(f"\nThe whole job: {result}, at {rows_per_s:.1f} rows/s and in {peak:,.0f} MB.")


if __name__ == "__main__":
    main()
