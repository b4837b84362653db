"""The allreduce beside gloo's, and what a step costs with a model that costs next to nothing.

gloo is timed on `all_reduce` alone. epochflow has no such call, so its time is a step's compute and
communication: the allreduce, and also writing the gradient and adding it to the weights.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from programs import epoch_lines, train
from turns import Entrants, in_turns, waiting_peers

SIZES = {"4 KB": 4 << 10, "64 KB": 64 << 10, "1 MB": 1 << 20, "4 MB": 4 << 20, "16 MB": 16 << 20, "64 MB": 64 << 20}


def steps_for(size: int) -> int:
    return max(30, min(1000, (1 << 30) // size))


def second_epoch(size: int, processes: int, workers: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        flags = ["--bytes", size, "--batches", steps_for(size), "--epochs", 2, "-w", workers, "--threads-per-worker", 1]
        train(Path(name), processes, *flags, program="examples/bench_step")
        return epoch_lines(Path(name))[1]


def allreduce(size: int) -> float:
    line = second_epoch(size, 2, 1)
    return float(1e6 * (line["time"]["compute"] + line["time"]["communication"]) / line["steps"])


def whole_step(processes: int, workers: int) -> float:
    line = second_epoch(4096, processes, workers)
    return float(1e6 * line["seconds"] / line["steps"])


def microseconds(rate: Callable[[], float]) -> float:
    return 1e6 / rate()


def compare(title: str, size: int, ours: Entrants, ways: Mapping[str, Sequence[object]], rounds: int) -> None:
    """Prints each entrant's median microseconds."""
    with ExitStack() as stack:
        peers = waiting_peers(stack, ["step.py", "--bytes", size, "--steps", steps_for(size)], ways)
        times = in_turns(title, ours | {name: partial(microseconds, rate) for name, rate in peers.items()}, rounds)
    medians = [statistics.median(found) for found in times.values()]
    print(f"\n| {title} | median µs | × the first |\n|---|---|---|")
    for name, median in zip(times, medians, strict=True):
        print(f"| {name} | {median:,.0f} | {median / medians[0]:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    for title, size in SIZES.items():
        ways: dict[str, Sequence[object]] = {"gloo": []}
        # At the largest size, writing the gradient is much of epochflow's time.
        if size == max(SIZES.values()):
            ways |= {"gloo after writing its tensor": ["--write"], "a step of DDP": ["--train"]}
        compare(f"an allreduce of {title}", size, {"epochflow -n 2": partial(allreduce, size)}, ways, rounds)
    ours: Entrants = {
        "epochflow -w 1": partial(whole_step, 1, 1),
        "epochflow -w 2": partial(whole_step, 1, 2),
        "epochflow -n 2": partial(whole_step, 2, 1),
    }
    compare("a step", 4096, ours, {"1 process": ["--train", "--processes", 1], "DDP": ["--train"]}, rounds)


if __name__ == "__main__":
    main()
