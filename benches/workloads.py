"""Wide & Deep and the river network beside PyTorch, in turns, and the river's late epochs beside its early ones.

All are timed after a warm-up. The peers hold their batches in memory. Run nothing else meanwhile.
"""

import argparse
import json
import re
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from programs import CHECKOUT, epoch_lines, train
from turns import on_two_cores

BATCH, WARMUP = 4096, 4


def write_clicks(path: Path, rows: int) -> None:
    """Outbrain's columns, with ids and labels drawn as the peer draws them."""
    rng = np.random.default_rng(0)
    columns: dict[str, object] = {name: rng.integers(0, 2, rows) for name in ["label", "display_id", "is_leak"]}
    text = (CHECKOUT / "pipelines/wide_and_deep/outbrain.toml").read_text()
    for name, kind in re.findall(r'^(\w+) = { kind = "(\w+)"', text, re.MULTILINE):
        width = 6 if "entity" in name else 3 if "topic" in name or "category" in name else 1
        if kind == "hashed":
            ids = rng.zipf(1.1, rows * width)
            columns[name] = pa.FixedSizeListArray.from_arrays(ids, width) if width > 1 else ids
        else:
            columns[name] = rng.integers(0, 2, rows) if kind == "identity" else rng.random(rows, dtype="f4")
    pq.write_table(pa.table(columns), path, row_group_size=BATCH)


def wide_and_deep(clicks: Path, hidden: list[int], steps: int, processes: int, workers: int, *more: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        flags = ["--train", clicks, "--batch-size", BATCH, "--lr", 0.05, "--deep_hidden_units", *hidden, "-w", workers]
        flags += ["--benchmark", "--benchmark_warmup_steps", WARMUP, "--benchmark_steps", WARMUP + steps]
        train(Path(name), processes, *flags, *more, "--results_dir", name, program="wide_and_deep")
        lines = (Path(name) / "log.json").read_text().splitlines()[1:-1]
    return float(statistics.harmonic_mean(json.loads(line[5:])["data"]["samplesps"] for line in lines))


def river(segments: int, epochs: int, processes: int, workers: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        flags = ["--segments", segments, "--pretrain-steps", 0, "--validation-days", 0, "--stride", 73, "-w", workers]
        train(Path(name), processes, *flags, "--epochs", epochs, program="river")
        lines = epoch_lines(Path(name))[1:]
    return float(sum(line["rows"] for line in lines) / sum(line["seconds"] for line in lines))


def late_epochs() -> None:
    with tempfile.TemporaryDirectory() as name:
        flags = ["--pretrain-steps", 0, "--epochs", 200, "--patience", 200, "--stride", 30, "-w", 2]
        train(Path(name), 1, *flags, program="river")
        lines = epoch_lines(Path(name))
    assert len(lines) == 200
    print("\n| median of | epochs 2 to 11 | epochs 191 to 200 | ratio |\n|---|---|---|---|")
    for title, field, unit in [("seconds", "seconds", 1), ("resident MB", "rss_bytes", 1e6)]:
        early, late = (statistics.median(line[field] / unit for line in part) for part in (lines[1:11], lines[-10:]))
        print(f"| {title} | {early:.3f} | {late:.3f} | {late / early:.2f} |")
    print(f"\nThe first epoch takes {lines[0]['seconds'] / lines[1]['seconds']:.2f} times as long as the second.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        clicks = Path(name) / "clicks.parquet"
        write_clicks(clicks, 64 * BATCH)
        for title, hidden, steps in [("5 × 1024", [1024] * 5, 12), ("256 and 128", [256, 128], 60)]:
            peer = ["wide_and_deep.py", "--steps", steps, "--hidden", *hidden]
            on_two_cores(f"Wide & Deep, {title}", partial(wide_and_deep, clicks, hidden, steps), peer, rounds)
    for segments, epochs, steps in [(42, 11, 30), (456, 3, 12)]:
        peer = ["river.py", "--steps", steps, "--segments", segments]
        on_two_cores(f"river, {segments} segments", partial(river, segments, epochs), peer, rounds)
    late_epochs()


if __name__ == "__main__":
    main()
