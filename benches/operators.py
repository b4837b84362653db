"""Operators at scale: checkpoints of much state, a join larger than a process's memory, and the cost of feedback.

The keys and the joined table are generated. It needs `prlimit`, and 4 GB of disk. Run nothing else meanwhile.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from programs import DEADLINE_SECONDS, Programs, epoch_lines, measured, train
from turns import compare

PROGRAM = "examples/bench_operators"
KEYS = [1_250_000, 2_500_000, 5_000_000, 10_000_000]
CAP_BYTES = 1_500_000_000
FEATURES = 1024
GROUP_ROWS = 2048


def timed(folder: Path, *flags: object) -> dict[str, float]:
    output, peak = measured(folder, Programs().directory / PROGRAM, "state", "--train", folder / "keys.parquet", *flags)
    return {name: float(value) for name, value in map(str.split, output.splitlines())} | {"peak": peak}


def pickled(path: Path, keys: int) -> float:
    """Returns the seconds to put a dict of so many keys on the disk, as torch.save would."""
    state = dict.fromkeys(np.random.default_rng(0).integers(1 << 63, size=keys).tolist(), 0)
    started = time.monotonic()
    with path.open("wb") as file:
        pickle.dump(state, file)
        file.flush()
        os.fsync(file.fileno())
    return time.monotonic() - started


def state(rounds: int) -> None:
    print(
        "\n| keys | MB | pause, s | on the disk, s | ns a key | × pickle | resume, s | peak MB |\n" + "|---" * 8 + "|"
    )
    for keys in KEYS:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            pq.write_table(pa.table({"key": np.arange(keys)}), folder / "keys.parquet")
            found = []
            for turn in range(rounds):
                out = ["--out", folder / f"run{turn}", "--shuffle-buffer", 1_000_000]
                saved = timed(folder, *out, "-w", 2)
                resumed = timed(folder, *out, "-w", 3, "--resume")
                found.append(saved | {"start": resumed["start"], "pickle": pickled(folder / "pickle", keys)})
            size = next((folder / "run0/checkpoints").glob("*/optimizer.safetensors")).stat().st_size
        one = {name: statistics.median(each[name] for each in found) for name in found[0]}
        print(
            f"| {keys:,} | {size / 1e6:.0f} | {one['pause']:.2f} | {one['saved']:.2f} | {one['saved'] / keys * 1e9:.0f} "
            f"| {one['saved'] / one['pickle']:.2f} | {one['start']:.2f} | {one['peak']:.0f} |",
            flush=True,
        )


def write_table(path: Path, groups: int) -> None:
    rng = np.random.default_rng(0)
    schema = pa.schema({"key": pa.int64(), "features": pa.list_(pa.float32(), FEATURES)})
    with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
        for group in range(groups):
            values = pa.array(rng.random(GROUP_ROWS * FEATURES, dtype=np.float32))
            keys = np.arange(GROUP_ROWS) + group * GROUP_ROWS
            writer.write_table(pa.table([keys, pa.FixedSizeListArray.from_arrays(values, FEATURES)], schema=schema))


def join() -> None:
    groups = -(-2 * CAP_BYTES // (4 * FEATURES * GROUP_ROWS))
    print(f"\n| a table of {groups * GROUP_ROWS * FEATURES * 4 / 1e9:.2f} GB, a cap of {CAP_BYTES / 1e9} GB | result |")
    print("|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_table(folder / "table.parquet", groups)
        keys = np.random.default_rng(1).integers(groups * GROUP_ROWS, size=500_000)
        pq.write_table(pa.table({"key": keys}), folder / "keys.parquet")
        flags = ["join", "--train", folder / "keys.parquet", "--table", folder / "table.parquet"]
        capped = [f"--data={CAP_BYTES}", "/usr/bin/time", "-aqf", "%M", "-o", folder / "peaks"]
        command = [*capped, Programs().directory / PROGRAM, *flags]
        started = time.monotonic()
        Programs(Path("/usr/bin")).train(folder, 4, *command, program="prlimit")
        seconds = time.monotonic() - started
        peak = max(map(int, (folder / "peaks").read_text().split())) * 1024
        line = epoch_lines(folder)[0]
        print(
            f"| 4 processes | {line['rows']:,} rows at {line['rows_per_s']:,.0f} a second, after "
            f"{seconds - line['seconds']:.1f} s to start and load; the largest peak is {peak / 1e9:.2f} GB |"
        )
        words = ["prlimit", *map(str, command)]
        alone = subprocess.run(words, check=False, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
        if alone.returncode == 0:
            sys.exit("error: one process has held the whole table, so the cap does not work here")
        print(f"| 1 process | {alone.stderr.strip().splitlines()[0]} |", flush=True)


def epoch_rate(mnist: Path, task: str) -> float:
    """Returns the rows a second of the epochs after the first, which are those that wait for feedback."""
    with tempfile.TemporaryDirectory() as name:
        data = mnist / "train-images-idx3-ubyte.gz"
        train(Path(name), 1, task, "--train", data, "--epochs", 4, "-w", 2, program=PROGRAM)
        lines = epoch_lines(Path(name))[1:]
        return float(sum(line["rows"] for line in lines) / sum(line["seconds"] for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="the directory of MNIST's gzipped IDX files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["state", "join", "feedback"])
    args = parser.parse_args()
    if args.only in (None, "state"):
        state(args.rounds)
    if args.only in (None, "join"):
        join()
    if args.only in (None, "feedback"):
        entrants = {task: partial(epoch_rate, args.mnist, task) for task in ["no-feedback", "column", "sampler"]}
        compare("feedback", {**entrants}, ["no-feedback"], args.rounds)


if __name__ == "__main__":
    main()
