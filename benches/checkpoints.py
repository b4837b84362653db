"""What checkpoints cost: the time to the first step after a resume, and the time that saving takes from training."""

import argparse
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from programs import CHECKOUT, DEADLINE_SECONDS, train

FILES, FILE_ROWS, BATCH = 20, 250_000, 4096


def write_table(folder: Path) -> None:
    """Generated: 13 float and 26 integer columns and a label, in row groups of 5,000."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for part in range(FILES):
        floats = {f"f{i}": rng.random(FILE_ROWS, dtype=np.float32) for i in range(13)}
        integers = {f"c{i}": rng.integers(0, 1000, FILE_ROWS) for i in range(26)}
        table = pa.table(floats | integers | {"label": rng.integers(0, 2, FILE_ROWS)})
        pq.write_table(table, folder / f"part-{part}.parquet", row_group_size=5000)


def first_step(folder: Path, out: str, max_steps: int) -> float:
    command = [
        str(CHECKOUT / "target/release/examples/bench_table"),
        "--shuffle-buffer",
        "100000",
        "-w",
        "2",
        "--resume",
    ]
    command += ["--out", out, "--max-steps", str(max_steps)]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=DEADLINE_SECONDS)
    return float(done.stdout.split()[0])


def resuming(folder: Path, rounds: int) -> None:
    """The batch at 90% has rows of two shuffle windows, which is the slowest case. Ten steps on, it has those of one."""
    write_table(folder / "table")
    late = int(0.9 * FILES * FILE_ROWS / BATCH)
    starts = {"a fresh start": 0, "a resume at 90%": late, "a resume 10 steps later": late + 10}
    seconds: dict[str, list[float]] = {name: [] for name in starts}
    for steps in filter(None, starts.values()):
        first_step(folder, f"saved-{steps}", steps)
    for turn in range(rounds):
        for name, steps in starts.items():
            if steps:
                shutil.copytree(folder / f"saved-{steps}", folder / f"{steps}-{turn}")
            seconds[name].append(first_step(folder, f"{steps}-{turn}", steps + 1))
    print("| to the first step | median seconds | ratio |\n|---|---|---|")
    for name, found in seconds.items():
        median = statistics.median(found)
        print(f"| {name} | {median:.3f} | {median / statistics.median(seconds['a fresh start']):.2f} |")
    print(flush=True)


def saving(mnist: Path, rounds: int) -> None:
    """Small batches have the shortest steps, so they are the hard case. Each run is timed from outside."""
    intervals = {"only at the end": 1_000_000, "every 100 steps": 100, "every 10 steps": 10}
    seconds: dict[str, list[float]] = {name: [] for name in intervals}
    data = ["--train", mnist / "train-images-idx3-ubyte.gz", "--batch-size", 128, "--steps", 450, "-w", 2]
    for _ in range(rounds):
        for name, interval in intervals.items():
            with tempfile.TemporaryDirectory() as folder:
                started = time.perf_counter()
                train(Path(folder), 1, *data, "--checkpoint-every", interval)
                seconds[name].append(time.perf_counter() - started)
    print("| checkpoints | median seconds | median ratio within a round | range |\n|---|---|---|---|")
    for name, found in seconds.items():
        ratios = [one / base for one, base in zip(found, seconds["only at the end"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {statistics.median(found):.2f} | {statistics.median(ratios):.3f} | {spread} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="the directory of MNIST's gzipped IDX files")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        resuming(Path(folder), args.rounds)
    saving(args.mnist, args.rounds)


if __name__ == "__main__":
    main()
