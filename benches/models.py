"""Transformers and convolutional networks beside the best of PyTorch.

epochflow is timed end to end, from opening its files. PyTorch runs as DDP and as one process, each with and without
torch.compile, and is timed after a warm-up. It downloads a model. Run nothing else meanwhile.
"""

import argparse
import gzip
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from tokenizers import Tokenizer

import fine_tuning
from programs import DEADLINE_SECONDS, Programs, rate, train, write_tokens
from turns import EAGER_AND_COMPILED, Entrants, figure, in_turns, waiting_peers

PARTS = ["gpt", "gpt_defaults", "finetune", "resnet", "classifier"]


def ours(program: str, *flags: object) -> float:
    with tempfile.TemporaryDirectory() as name:
        train(Path(name), 1, *flags, "-w", 2, program=program)
        return rate(Path(name))


def peak_flops() -> float:
    """Returns what two cores reach on nothing but fused multiply-adds."""
    command = [str(Programs().directory / "examples/bench_kernels"), "peak"]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    return 1e9 * sum(float(one.communicate(timeout=DEADLINE_SECONDS)[0]) for one in both)


class Bench:
    def __init__(self, folder: Path, data: Path, rounds: int) -> None:
        self.folder = folder
        self.data = data
        self.rounds = rounds
        self.mnist = data / "mnist/train-images-idx3-ubyte.gz"

    def beside_peers(self, title: str, own: Sequence[object], peer: Sequence[object], multiplications: float) -> None:
        """`own` and `peer` are programs with their flags. `multiplications` are those of a row's forward pass."""
        entrants: Entrants = {"epochflow": partial(ours, str(own[0]), *own[1:])}
        with ExitStack() as stack:
            rates = in_turns(title, entrants | waiting_peers(stack, peer, EAGER_AND_COMPILED), self.rounds)
        median, *theirs = map(statistics.median, rates.values())
        spread = f"{figure(min(rates['epochflow']))} to {figure(max(rates['epochflow']))}"
        share = 6 * multiplications * median / peak_flops()
        cells = [title, figure(median), spread, *map(figure, theirs), f"{median / max(theirs):.2f}", f"{share:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)

    def any_gpt(self, title: str, vocabulary: int, context: int, dropout: float, batch: int, steps: int) -> None:
        tokens = write_tokens(self.folder, vocabulary, steps * batch * context)
        shape = ["--vocabulary", vocabulary, "--context", context, "--dropout", dropout, "--batch-size", batch]
        layers, width = 4, 128
        per_token = width * (layers * (12 * width + context) + vocabulary)
        own = ["gpt", "--train", tokens, *shape, "--epochs", 1]
        self.beside_peers(title, own, ["gpt.py", *shape, "--steps", steps // 2], context * per_token)

    def gpt(self) -> None:
        self.any_gpt("`gpt`, 4,096 tokens, context 128, dropout 0.1, batch 16", 4096, 128, 0.1, 16, 50)

    def gpt_defaults(self) -> None:
        self.any_gpt("`gpt` at its defaults", 256, 64, 0, 12, 200)

    def finetune(self) -> None:
        model, sample = fine_tuning.prepare(self.folder, self.data / "banking77", steps=40)
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        tokenizer.no_padding()
        tokens = statistics.mean(len(tokenizer.encode(text).ids) for text in pd.read_csv(sample).text)
        own = ["finetune", "--model", model, "--train", sample, *fine_tuning.FLAGS, "--epochs", 1]
        peer = ["finetune.py", "--model", fine_tuning.MODEL, "--train", sample, "--steps", 20]
        self.beside_peers("`finetune`, MiniLM on Banking77", own, peer, tokens * 6 * 12 * 384**2)

    def resnet(self) -> None:
        """The images are MNIST's digits, tinted and enlarged to between 96 and 256 pixels."""
        rng = np.random.default_rng(0)
        digits = np.frombuffer(gzip.decompress(self.mnist.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28, 1)
        labels = gzip.decompress(self.mnist.with_name("train-labels-idx1-ubyte.gz").read_bytes())[8:]
        folder = self.folder / "digits"
        for index, ink in enumerate(digits[:3072] / 255):
            tinted = (ink * rng.uniform(140, 255, 3) + (1 - ink) * rng.uniform(0, 90, 3)).astype(np.uint8)
            width = int(rng.integers(96, 257))
            path = folder / f"digit-{labels[index]}/{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(tinted).resize((width, int(width * rng.uniform(0.75, 1.33)))).save(path, quality=90)
        own = ["resnet", "--train", folder, "--epochs", 1]
        # torchvision gives 1.81 billion for 224 × 224 pixels.
        self.beside_peers("`resnet`", own, ["resnet.py", "--train", folder, "--steps", 12], 1.81e9 * (64 / 224) ** 2)

    def classifier(self) -> None:
        own = ["classifier", "--train", self.mnist, "--epochs", 2]
        multiplications = 25 * (16 * 24**2 + 16 * 32 * 8**2) + 128 * (512 + 10)
        self.beside_peers("`classifier`", own, ["classifier.py", "--mnist", self.mnist.parent], multiplications)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of mnist and banking77")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    headings = ["median rows/s", "epochflow -w 2", "its range", *EAGER_AND_COMPILED, "× the best", "share of the peak"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(Path(name), args.data.resolve(), args.rounds)
        for part in args.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
