"""From JPEGs of ImageNet's size to normalised crops of 224 × 224, with no model, beside torchvision's DataLoader.

The pictures are generated. It needs `taskset` and two cores. Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from programs import CHECKOUT, Programs, measured
from turns import Entrants, compare

USUAL = "DataLoader, Pillow"
TUNED = "DataLoader, decode_image and bytes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=6400)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(
            [sys.executable, CHECKOUT / "benches/peers/photos.py", folder / "images", str(args.images)], check=True
        )

        def on(count: int, *command: object) -> str:
            return measured(folder, "taskset", "-c", ",".join(map(str, cores[:count])), *command)[0]

        def ours(count: int, workers: int) -> Callable[[], float]:
            program = Programs().directory / "examples/bench_images"
            return lambda: float(args.images / float(on(count, program, "--train", folder / "images", "-w", workers)))

        def theirs(*words: str) -> Callable[[], float]:
            command = [sys.executable, CHECKOUT / "benches/peers/image_loader.py", folder / "images", 2, *words]
            return lambda: float(args.images / json.loads(on(2, *command))["seconds"])

        entrants: Entrants = {
            "epochflow -w 1": ours(2, 1),
            USUAL: theirs("pillow", "floats"),
            "epochflow -w 2": ours(2, 2),
            TUNED: theirs("torchvision"),
            "epochflow -w 1, one core": ours(1, 1),
        }
        compare("images", entrants, [USUAL, TUNED, "epochflow -w 1, one core"], args.rounds)


if __name__ == "__main__":
    main()
