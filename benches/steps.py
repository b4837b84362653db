"""The allreduce beside gloo's, and what a step costs with a model that costs next to nothing.

gloo is timed on `all_reduce` alone. epochflow has no such call, so its time is a step's compute and
communication: the allreduce, and also writing the gradient and adding it to the weights.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from programs import epoch_lines, peer_rate, train
from turns import Entrants, in_turns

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


def peer(size: int, *flags: object) -> float:
    return 1e6 / peer_rate("step.py", "--bytes", size, "--steps", steps_for(size), *flags)


def medians(title: str, entrants: Entrants, rounds: int) -> list[float]:
    return [statistics.median(found) for found in in_turns(title, entrants, rounds).values()]


def like_for_like(rounds: int) -> None:
    """At the largest size, writing the gradient is much of epochflow's time."""
    size = max(SIZES.values())
    entrants: Entrants = {
        "epochflow -n 2": partial(allreduce, size),
        "gloo alone": partial(peer, size),
        "gloo after writing its tensor": partial(peer, size, "--write"),
        "a step of DDP": partial(peer, size, "--train"),
    }
    print_row("the largest size", entrants, rounds)


def print_row(title: str, entrants: Entrants, rounds: int) -> None:
    found = " | ".join(f"{time:,.0f}" for time in medians(title, entrants, rounds))
    print(f"\n| {title} | {' | '.join(entrants)} |\n{'|---' * (len(entrants) + 1)}|\n| median µs | {found} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| median µs | epochflow -n 2 | gloo | gloo as a multiple |\n|---|---|---|---|")
    for title, size in SIZES.items():
        ours, gloo = medians(title, {"ours": partial(allreduce, size), "gloo": partial(peer, size)}, rounds)
        print(f"| {title} | {ours:,.0f} | {gloo:,.0f} | {gloo / ours:.2f} |", flush=True)
    like_for_like(rounds)
    entrants: Entrants = {
        "epochflow -w 1": partial(whole_step, 1, 1),
        "1 process": partial(peer, 4096, "--train", "--processes", 1),
        "-w 2": partial(whole_step, 1, 2),
        "-n 2": partial(whole_step, 2, 1),
        "DDP": partial(peer, 4096, "--train"),
    }
    print_row("a step", entrants, rounds)


if __name__ == "__main__":
    main()
