"""Trains the autoencoder with epochflow and with PyTorch in turns, and prints medians and ratios.

epochflow is timed end to end: from opening the gzipped files to the last step, its first steps included.
The peers have their data in memory and are timed after a warm-up. Run nothing else meanwhile.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from programs import peer_rate, rate, train

MNIST_ROWS = 60_000
DDP = "PyTorch DDP, 2 processes, tuned"
ALONE = "PyTorch, 1 process on 2 threads"
PRODUCTS = "the matrix products alone"


def peer(mnist: Path, batch: int, *flags: str) -> float:
    steps = min(300, MNIST_ROWS // batch)
    return peer_rate("autoencoder.py", "--mnist", mnist, "--batch-size", batch, "--steps", steps, *flags)


def epochflow(mnist: Path, batch: int, epochs: int, workers: int, processes: int) -> float:
    data = mnist / "train-images-idx3-ubyte.gz"
    with tempfile.TemporaryDirectory() as name:
        train(Path(name), processes, "--train", data, "--batch-size", batch, "--epochs", epochs, "-w", workers)
        return rate(Path(name))


def compare(mnist: Path, batch: int, epochs: int, rounds: int) -> None:
    entrants: dict[str, Callable[[], float]] = {
        "epochflow -w 2": partial(epochflow, mnist, batch, epochs, 2, 1),
        DDP: partial(peer, mnist, batch),
        "epochflow -n 2": partial(epochflow, mnist, batch, epochs, 1, 2),
        ALONE: partial(peer, mnist, batch, "--processes", "1", "--threads", "2"),
        "epochflow -w 1": partial(epochflow, mnist, batch, epochs, 1, 1),
        PRODUCTS: partial(peer, mnist, batch, "--matmuls-only"),
    }
    rates: dict[str, list[float]] = {name: [] for name in entrants}
    for turn in range(rounds):
        print(f"batch {batch}: round {turn + 1} of {rounds}", file=sys.stderr, flush=True)
        for name, entrant in entrants.items():
            rates[name].append(entrant())

    medians = {name: statistics.median(found) for name, found in rates.items()}
    print(f"\n| batch {batch} | median rows/s | range | × DDP | × 1 process | × products |\n|---|---|---|---|---|---|")
    for name in sorted(rates, key=lambda name: not name.startswith("epochflow")):
        ratios = " | ".join(f"{medians[name] / medians[base]:.2f}" for base in (DDP, ALONE, PRODUCTS))
        print(f"| {name} | {medians[name]:,.0f} | {min(rates[name]):,.0f} to {max(rates[name]):,.0f} | {ratios} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="the directory of MNIST's gzipped IDX files")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1024, 128])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not (args.mnist / "train-images-idx3-ubyte.gz").is_file():
        sys.exit(f"error: {args.mnist} holds no train-images-idx3-ubyte.gz; set DATA to the directory above MNIST's")
    for batch in args.batch_sizes:
        compare(args.mnist, batch, args.epochs, args.rounds)


if __name__ == "__main__":
    main()
