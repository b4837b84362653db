"""Shows that time and memory grow no faster than the input. All data is generated.

Every program runs under a cap on its memory and its time. Run nothing else meanwhile.
"""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from programs import DEADLINE_SECONDS, Programs, epoch_lines

PROGRAMS = Programs().directory
CAPS = ["prlimit", f"--data={5 << 30}", "timeout", DEADLINE_SECONDS]
LINE_BYTES = 256 << 20
MB = 1e6


@dataclass
class Cost:
    seconds: float
    peak_bytes: int


def measure_all(folder: Path, commands: list[list[object]], status: int = 0) -> list[Cost]:
    """Runs programs side by side. A fork would count this script's memory, so `time` measures the peak."""
    started = time.monotonic()
    children = []
    for at, (program, *flags) in enumerate(commands):
        words = [*CAPS, "/usr/bin/time", "-qf", "%M", "-o", f"peak{at}", PROGRAMS / str(program), *flags]
        with (folder / f"log{at}").open("w") as log:
            children.append(subprocess.Popen(list(map(str, words)), cwd=folder, stdout=log, stderr=log))
    costs = []
    for at, child in enumerate(children):
        if child.wait() != status:
            sys.exit(f"{commands[at]} ended with {child.returncode}: {(folder / f'log{at}').read_text()[-2000:]}")
        costs.append(Cost(time.monotonic() - started, 1024 * int((folder / f"peak{at}").read_text())))
    return costs


def measure(folder: Path, *command: object, rounds: int = 1, status: int = 0) -> Cost:
    costs = [measure_all(folder, [list(command)], status)[0] for _ in range(rounds)]
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.peak_bytes for cost in costs))


def table(*headings: str) -> None:
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def columns(folder: Path) -> None:
    """The time of an empty start is taken off, since it would hide the growth."""
    (folder / "one.csv").write_text("a\n1\n")
    start = measure(folder, "epochflow-tools", "inspect", "one.csv", rounds=5).seconds
    table("seconds to open and read 10 rows", "10,000 columns", "100,000", "ratio", "without the start")
    for ending in ["csv", "jsonl", "parquet"]:
        seconds = []
        for count in [10_000, 100_000]:
            names = [f"c{at}" for at in range(count)]
            path = folder / f"wide.{ending}"
            if ending == "csv":
                path.write_text(",".join(names) + "\n" + (",".join("1" * count) + "\n") * 10)
            elif ending == "jsonl":
                path.write_text(("{" + ",".join(f'"{name}":1' for name in names) + "}\n") * 10)
            else:
                pq.write_table(pa.table([pa.array([1] * 10)] * count, names), path)
            seconds.append(measure(folder, "epochflow-tools", "inspect", path, "--check", rounds=5).seconds)
        row(ending, *seconds, seconds[1] / seconds[0], (seconds[1] - start) / (seconds[0] - start))


def lines(folder: Path) -> None:
    count = LINE_BYTES // 2 - 16
    table("a line of 256 MiB", "seconds", "peak MB", "× the line")
    for title, name, parts, status in [
        ("a JSON list of digits", "line.jsonl", [b'{"a":[', b"1," * count, b"1]}\n"], 0),
        ("a JSON text", "line.jsonl", [b'{"a":"', b"ab" * count, b'"}\n'], 0),
        ("a CSV field", "line.csv", [b"a,b\nx,1\n", b"ab" * count, b",2\n"], 0),
        ("commas in CSV, refused", "line.csv", [b"1," * count, b"1\n"], 2),
    ]:
        (folder / name).write_bytes(b"".join(parts))
        cost = measure(folder, "epochflow-tools", "inspect", name, "--check", status=status)
        row(title, cost.seconds, round(cost.peak_bytes / MB), cost.peak_bytes / LINE_BYTES)


def link_many(folder: Path, count: int, ending: str, content: bytes) -> None:
    """Links take no room. A file can have only some thousands."""
    for at in range(count):
        path = folder / str(at % 10) / f"{at:07}.{ending}"
        if at < 10:
            path.parent.mkdir(parents=True)
        if at % 10_000 == 0:
            original = path
            path.write_bytes(content)
        else:
            os.link(original, path)


def files(folder: Path) -> None:
    image, parquet = io.BytesIO(), io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 2, (28, 28), np.uint8) * 255).save(image, "png")
    one = pa.table({"image": [image.getvalue()], "label": [0]})
    pq.write_table(one, parquet)
    table("to the first step and its checkpoint", "seconds", "peak MB", "more bytes for each", "checkpoint, bytes")
    base = 0
    for title, count in [("images", 1000), ("images", 10**6), ("Parquet files", 10**5), ("row groups", 10**5)]:
        with tempfile.TemporaryDirectory(dir=folder) as name:
            data = Path(name) / "data"
            if title == "row groups":
                pq.write_table(one.take([0] * count), data, row_group_size=1)
            else:
                link_many(
                    data, count, *(("png", image.getvalue()) if title == "images" else ("pq", parquet.getvalue()))
                )
            cost = measure(
                Path(name),
                "autoencoder",
                "--train",
                data,
                "--max-steps",
                1,
                "--cache-mb",
                256 * (title == "images"),
                "--out",
                "run",
            )
            size = sum(path.stat().st_size for path in Path(name).glob("run/checkpoints/*/*"))
        base = base or cost.peak_bytes
        each = round((cost.peak_bytes - base) / count)
        row(f"{count:,} {title}", cost.seconds, round(cost.peak_bytes / MB), each, f"{size:,}")


def epochs(folder: Path) -> None:
    flags = ["--bytes", 4, "--batches", 2, "--log-samples", "--validation-split", 0.2, "--threads-per-worker", 1]
    seconds = []
    for count in [1000, 10_000]:
        measure(folder, "examples/bench_step", *flags, "--epochs", count, "--out", "run", "--resume")
        seconds.append(measure(folder, "epochflow-tools", "audit", "run", rounds=5).seconds)
    table("", "1,000 epochs", "10,000", "ratio")
    row("seconds for `audit`", *seconds, seconds[1] / seconds[0])

    with tempfile.TemporaryDirectory(dir=folder) as name:
        measure(Path(name), "examples/bench_step", *flags, "--epochs", 8000, "--out", "run")
        logged = epoch_lines(Path(name))
        ends = sorted(path.stat().st_mtime for path in Path(name).glob("run/samples/*"))
    table("with an evaluation and a checkpoint", "epochs 500 to 1,500", "7,000 to 8,000", "ratio")
    early, late = ends[1500] - ends[500], ends[-1] - ends[-1001]
    row("ms an epoch", early, late, late / early)
    early, late = logged[1500]["rss_bytes"] / MB, logged[-1]["rss_bytes"] / MB
    row("resident MB", early, late, late / early)


def resume(folder: Path) -> None:
    flags = ["--bytes", 500_000_000, "--adam", "--batches", 8, "--out", "run", "--resume", "-n", 4, "--meet"]
    peaks = []
    for steps in [3, 6]:
        shared = [
            "examples/bench_step",
            *flags,
            f"127.0.0.1:{20_000 + os.getpid() % 9000 + steps}",
            "--max-steps",
            steps,
        ]
        peaks.append([cost.peak_bytes for cost in measure_all(folder, [[*shared, "-p", at] for at in range(4)])])
    table("peak MB with a model of 500 MB and Adam", "fresh", "resumed", "ratio")
    for at, (fresh, resumed) in enumerate(zip(*peaks, strict=True)):
        row(f"process {at} of 4", round(fresh / MB), round(resumed / MB), resumed / fresh)


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {part.__name__: part for part in [columns, lines, files, epochs, resume]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
