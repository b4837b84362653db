"""From Parquet files to shuffled tensor batches, with no model and no cache: beside Python's loaders, and at scale.

All are timed from opening the files to the last batch, with the files in the page cache. Run nothing else meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from programs import CHECKOUT, DEADLINE_SECONDS

ROWS, ROW_BYTES, CAP_BYTES = 2_000_000, 13 * 4 + 27 * 8, 1 << 30
OURS = "epochflow -w 2"


def peer(python: Path, job: str, table: Path) -> float:
    command = [str(python), str(CHECKOUT / "benches/peers/loader.py"), job, str(table)]
    done = subprocess.run(command, check=True, capture_output=True, timeout=DEADLINE_SECONDS)
    result = json.loads(done.stdout)
    assert result["rows"] == ROWS
    return float(result["rows"] / result["rows_per_s"])


def epochflow(table: Path, *flags: str, capped: bool = False) -> tuple[float, int]:
    """The seconds to the end, or with --max-steps to the first step, and the peak of resident memory in bytes."""

    command = ["prlimit", f"--cpu={DEADLINE_SECONDS}", *([f"--data={CAP_BYTES}"] if capped else [])]
    command += [str(CHECKOUT / "target/release/examples/bench_table"), "--train", str(table), "-w", "2"]
    command += ["--shuffle-buffer", "250000", "--cache-mb", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        _, status, usage = os.wait4(child.pid, 0)
        output, messages = child.communicate()
    if status != 0:
        sys.exit(messages.decode())
    return float(output.split()[0]), usage.ru_maxrss * 1024


def compare(table: Path, petastorm: Path, rounds: int) -> None:
    entrants: dict[str, Callable[[], float]] = {
        OURS: lambda: epochflow(table)[0],
        "pyarrow, decoding alone": partial(peer, Path(sys.executable), "decode", table),
        "a loader by hand on pyarrow": partial(peer, Path(sys.executable), "arrow-shuffle", table),
        "Petastorm": partial(peer, petastorm, "petastorm", table),
    }
    turns = [{name: ROWS / entrant() for name, entrant in entrants.items()} for _ in range(rounds)]
    ours = statistics.median(turn[OURS] for turn in turns)
    print("| | median rows/s | range | epochflow as a multiple |\n|---|---|---|---|")
    for name in entrants:
        rates = [turn[name] for turn in turns]
        median = statistics.median(rates)
        print(f"| {name} | {median:,.0f} | {min(rates):,.0f} to {max(rates):,.0f} | {ours / median:.2f} |")


def scale(table: Path, rounds: int) -> None:
    large, small = table.with_name("large"), table.with_name("small")
    large.mkdir()
    small.mkdir()
    for copy in range(10):
        for file in table.iterdir():
            os.link(file, large / f"{copy}-{file.name}")
    turns = [(epochflow(table), epochflow(large)) for _ in range(rounds)]
    print("\n| median of | 2 million rows | 20 million | ratio |\n|---|---|---|---|")
    for title, field, unit in [("seconds", 0, 1), ("peak resident MB", 1, 1e6)]:
        one, ten = (statistics.median(turn[size][field] / unit for turn in turns) for size in (0, 1))
        print(f"| {title} | {one:.2f} | {ten:.2f} | {ten / one:.2f} |")

    seconds, peak = epochflow(large, capped=True)
    print(f"\n{10 * ROWS * ROW_BYTES / 1e9:.1f} GB of rows under a cap of 1 GiB: {seconds:.1f} s, {peak / 1e6:.0f} MB")
    pq.write_table(pq.read_table(next(table.iterdir())).slice(0, 100), small / "0.parquet")
    for copy in range(1, 10_000):
        os.link(small / "0.parquet", small / f"{copy}.parquet")
    (first, _), (seconds, peak) = epochflow(small, "--max-steps", "1"), epochflow(small)
    print(f"10,000 files of 100 rows: {first:.1f} s to the first step, {seconds:.1f} s in all, {peak / 1e6:.0f} MB\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--petastorm", type=Path, required=True, help="a Python that has Petastorm")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "table"
        peer(Path(sys.executable), "make", table)
        compare(table, args.petastorm, args.rounds)
        scale(table, args.rounds)


if __name__ == "__main__":
    main()
