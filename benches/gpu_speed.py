"""Times the programs beside PyTorch on GPUs. All data and all weights are generated.

It needs what scripts/gpu.py needs, and torchvision and pandas. epochflow reads the files, and is timed over the last
three quarters of an epoch. PyTorch is timed after a warm-up. Run nothing else meanwhile.
"""

import gzip
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import gpu_machine
from programs import DEADLINE_SECONDS, Programs, epoch_lines, write_tokens
from turns import Entrants, compare, waiting_peers
from workloads import write_clicks

PARTS = ["autoencoder", "wide_and_deep", "river", "gpt_defaults", "gpt2", "gpt2_dropout", "finetune", "resnet"]
GPT2 = ["--layers", 12, "--heads", 12, "--width", 768]


@dataclass
class Bench:
    programs: Programs
    gpus: int
    folder: Path
    rounds: int
    device: str
    compiles: bool
    # A rehearsal takes this part of the data.
    scale: float

    def count(self, full: int) -> int:
        return 3 + int(full * self.scale)

    def rate(self, program: str, *flags: object) -> float:
        """Watches the step log grow, since an epoch's own rate includes CUDA's start or a checkpoint."""
        with tempfile.TemporaryDirectory() as name:
            log = Path(name) / "run/steps.jsonl"
            seen: dict[int, float] = {}
            deadline = time.perf_counter() + DEADLINE_SECONDS
            with self.programs.start(Path(name), 1, program, *flags, "-w", self.gpus, "--epochs", 1) as (child,):
                while child.poll() is None and time.perf_counter() < deadline:
                    seen.setdefault(log.stat().st_size if log.exists() else 0, time.perf_counter())
                    time.sleep(0.001)
                if child.poll() != 0:
                    child.kill()
                    sys.exit(f"error: {program} failed or did not end: {child.communicate()[1]}")
            print(f"{program}: {epoch_lines(Path(name))[0]['time']}", file=sys.stderr)
            text = log.read_bytes()
        warm = min(size for size in seen if size >= len(text) / 4)
        rows = sum(json.loads(line)["rows"] for line in text.splitlines()[text[:warm].count(b"\n") :])
        return float(rows / (seen[len(text)] - seen[warm]))

    def compare(
        self,
        title: str,
        program: str,
        shared: Sequence[object],
        own: Sequence[object],
        theirs: Sequence[object],
        *,
        bf16: bool = False,
    ) -> None:
        """Each side gets its flags and the `shared` ones."""
        shared = [*shared, "--device", self.device]
        if bf16:
            title += ", bf16"
            own = [*own, "--precision", "bf16"]
            theirs = [*theirs, "--bf16"]
        peer = [f"{program}.py", *shared, *theirs, "--processes", self.gpus]
        peers: dict[str, Sequence[object]] = {"PyTorch": []}
        if self.compiles:
            peers["compiled PyTorch"] = ["--compile"]
        with ExitStack() as stack:
            entrants: Entrants = {"epochflow": partial(self.rate, program, *shared, *own)}
            compare(title, entrants | waiting_peers(stack, peer, peers), list(peers), self.rounds)

    def autoencoder(self) -> None:
        """The images are in MNIST's form, and about as sparse."""
        rows = self.count(240_000)
        rng = np.random.default_rng(0)
        images = self.folder / "train-images-idx3-ubyte.gz"
        pixels = rng.integers(0, 256, (rows, 784), np.uint8) * (rng.random((rows, 784), np.float32) < 0.2)
        images.write_bytes(gzip.compress(struct.pack(">4I", 0x803, rows, 28, 28) + pixels.tobytes(), 1))
        labels = struct.pack(">2I", 0x801, rows) + rng.integers(0, 10, rows, np.uint8).tobytes()
        (self.folder / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
        theirs = ["--mnist", self.folder, "--steps", self.count(300)]
        self.compare("the autoencoder, batch 1,024", "autoencoder", ["--batch-size", 1024], ["--train", images], theirs)

    def wide_and_deep(self) -> None:
        clicks = self.folder / "clicks.parquet"
        write_clicks(clicks, self.count(1_000_000))
        own = ["--train", clicks, "--lr", 0.05]
        theirs = ["--steps", self.count(30)]
        self.compare("Wide & Deep, batch 16,384", "wide_and_deep", ["--batch-size", 16384], own, theirs)

    def river(self) -> None:
        own = ["--pretrain-steps", 0, "--validation-days", 0, "--stride", 60, "--segments", 456]
        self.compare("the river network", "river", ["--batch-size", 2 * self.gpus], own, ["--steps", self.count(5)])

    def any_gpt(
        self, title: str, vocabulary: int, context: int, batch: int, steps: int, *shape: object, bf16: bool = False
    ) -> None:
        tokens = write_tokens(self.folder, vocabulary, self.count(steps) * batch * context)
        shared = ["--vocabulary", vocabulary, "--context", context, "--batch-size", batch, *shape]
        self.compare(title, "gpt", shared, ["--train", tokens], ["--steps", self.count(steps)], bf16=bf16)

    def gpt_defaults(self) -> None:
        self.any_gpt("`gpt` at its defaults", 256, 64, 12, 200, "--dropout", 0)

    def gpt2(self) -> None:
        self.any_gpt("GPT-2 (124M), 16 × 1,024 tokens", 50304, 1024, 16, 25, *GPT2, "--dropout", 0, bf16=True)

    def gpt2_dropout(self) -> None:
        self.any_gpt("GPT-2 with dropout, 16 × 1,024 tokens", 50304, 1024, 16, 15, *GPT2, "--dropout", 0.1, bf16=True)

    def finetune(self) -> None:
        """The model is BERT-base with random weights. A text has 16 to 128 tokens."""
        import transformers

        words = [f"w{index}" for index in range(30_517)]
        vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
        saved = self.folder / "bert"
        transformers.BertModel(transformers.BertConfig()).save_pretrained(saved)
        transformers.BertTokenizer(vocab={word: at for at, word in enumerate(vocabulary)}).save_pretrained(saved)
        model = self.folder / "model"
        task = ["--task", "text-classification", "--labels", 77, "--python", sys.executable, "--out", model]
        command = list(map(str, [self.programs.directory / "epochflow", "import", saved, *task]))
        subprocess.run(command, env=os.environ | self.programs.variables, check=True, timeout=DEADLINE_SECONDS)

        steps = self.count(60)
        rng = np.random.default_rng(0)
        lengths = rng.integers(14, 127, steps * 64)
        texts = [" ".join(words[at] for at in rng.integers(len(words), size=length)) for length in lengths]
        table = self.folder / "texts.csv"
        pd.DataFrame({"text": texts, "category": np.arange(len(texts)) % 77}).to_csv(table, index=False)
        shared = ["--train", table, "--batch-size", 64]
        own = ["--model", model, "--label", "category"]
        self.compare("BERT-base, batch 64", "finetune", shared, own, ["--model", saved, "--steps", steps], bf16=True)

    def resnet(self) -> None:
        """The images are smooth JPEGs of 500 × 375 pixels. Each side has all cores to decode them."""
        rng = np.random.default_rng(0)
        folder = self.folder / "images"
        steps = self.count(40)
        for label in range(10):
            (folder / f"class-{label}").mkdir(parents=True)
        for index in range(steps * 256):
            path = folder / f"class-{index % 10}/{index}.jpg"
            if index < 100:
                Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).resize((500, 375)).save(path, quality=90)
            else:
                path.hardlink_to(folder / f"class-{index % 10}/{index % 100}.jpg")
        shared = ["--train", folder, "--batch-size", 256, "--side", 224]
        theirs = ["--steps", steps, "--loaders", len(os.sched_getaffinity(0)) // self.gpus]
        self.compare("ResNet-18 from JPEGs, 256 × 224²", "resnet", shared, [], theirs, bf16=True)


def main() -> None:
    parser = gpu_machine.arguments(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also time PyTorch with torch.compile")
    parser.add_argument(
        "--rehearse", action="store_true", help="try it on the CPU, with --gpus 1; the figures mean nothing"
    )
    args = parser.parse_args()
    programs, gpus = gpu_machine.programs_and_gpus(args)
    device, scale = ("cpu", 0.01) if args.rehearse else ("cuda", 1)
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            getattr(Bench(programs, gpus, Path(folder), args.rounds, device, args.compile, scale), part)()


if __name__ == "__main__":
    main()
