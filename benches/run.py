"""The autoencoder beside PyTorch in turns, and the cost of equal bits.

epochflow is timed end to end: from opening the gzipped files to the last step, its first steps included.
The peers have their data in memory and are timed after a warm-up. Run nothing else meanwhile.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from programs import rate, train
from turns import EAGER_AND_COMPILED, Entrants, compare, on_two_cores

MNIST_ROWS = 60_000


def epochflow(mnist: Path, batch: int, epochs: int, processes: int, workers: int, *more: object) -> float:
    data = mnist / "train-images-idx3-ubyte.gz"
    with tempfile.TemporaryDirectory() as name:
        train(Path(name), processes, "--train", data, "--batch-size", batch, "--epochs", epochs, "-w", workers, *more)
        return rate(Path(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="the directory of MNIST's gzipped IDX files")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1024, 128])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not (args.mnist / "train-images-idx3-ubyte.gz").is_file():
        sys.exit(f"error: {args.mnist} holds no train-images-idx3-ubyte.gz; set DATA to the directory above MNIST's")
    for batch in args.batch_sizes:
        steps = min(300, MNIST_ROWS // batch)
        peer = ["autoencoder.py", "--mnist", args.mnist, "--batch-size", batch, "--steps", steps]
        ours = partial(epochflow, args.mnist, batch, args.epochs)
        on_two_cores(f"batch {batch}", ours, peer, args.rounds, EAGER_AND_COMPILED)
        plain = partial(epochflow, args.mnist, batch, 1, 1, 2)
        entrants: Entrants = {"--micro-batches 8": partial(plain, "--micro-batches", 8), "without": plain}
        compare(f"one epoch at batch {batch}", entrants, ["without"], args.rounds)


if __name__ == "__main__":
    main()
