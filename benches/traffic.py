"""Counts what each worker sends in a step, from 2 to 32 workers. It times nothing.

It fails if any worker sends more gradients and weights than 2.1 times the model's size.
"""

import sys
import tempfile
from pathlib import Path

from programs import epoch_lines, train
from workloads import BATCH, write_clicks

MOST = 2.1
APART = [(2, 1), (4, 1), (8, 1), (16, 1), (32, 1), (4, 8)]
# Each process holds 0.4 GB of tables.
TOGETHER = [(2, 1), (4, 1), (8, 1), (8, 2), (8, 4)]


def count(program: str, processes: int, workers: int, *flags: object) -> bool:
    with tempfile.TemporaryDirectory() as name:
        train(Path(name), processes, *flags, "-w", workers, "--epochs", 1, "--timeout", 300, program=program)
        line, model = epoch_lines(Path(name))[0], (Path(name) / "run/model.safetensors").stat().st_size
    floats, total, messages = (
        max(usage[field] for usage in line["workers"]) / line["steps"]
        for field in ["gradient_bytes_sent", "bytes_sent", "messages_sent"]
    )
    cells = [f"{floats / 1e3:,.1f}", f"{floats / model:.3f}", f"{(total - floats) / 1e3:,.1f}", f"{messages:,.0f}"]
    print(f"| {program} | {processes} × {workers} | {' | '.join(cells)} |", flush=True)
    return bool(floats < MOST * model)


def main() -> None:
    print(
        "| the busiest worker's step | processes × workers | gradients and weights, kB | × the model | other kB | messages |"
    )
    print("|---" * 6 + "|")
    held = [count("autoencoder", *layout, "--batch-size", 256) for layout in APART]
    with tempfile.TemporaryDirectory() as name:
        clicks = Path(name) / "clicks.parquet"
        write_clicks(clicks, 8 * BATCH)
        flags = ["--train", clicks, "--batch-size", BATCH, "--deep_hidden_units", 256, 128]
        held += [count("wide_and_deep", *layout, *flags) for layout in TOGETHER]
    flags = ["--pretrain-steps", 0, "--validation-days", 0, "--stride", 10, "--batch-size", 32]
    held += [count("river", *layout, *flags) for layout in APART]
    if not all(held):
        sys.exit(f"error: a worker sent more than {MOST} times the model's size")


if __name__ == "__main__":
    main()
