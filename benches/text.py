"""Packing, mixing and `gpt`: shares, padding, memory, and speed beside Hugging Face `datasets`.

Its real documents are Shakespeare's speeches, Banking77's questions, and the Python files of the installed PyTorch and
transformers. It downloads GPT-2's tokenizer. Run nothing else meanwhile.
"""

import argparse
import importlib.util
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download

from programs import CHECKOUT, Programs, epoch_lines, measured
from turns import in_turns

GPT = Programs().directory / "gpt"
PACK = Programs().directory / "examples/bench_tokens"
CONTEXT = 1024
PARTS = ["shares", "padding", "flat", "activations", "loading"]


class Bench:
    def __init__(self, folder: Path, data: Path, rounds: int) -> None:
        self.folder = folder
        self.rounds = rounds
        self.shakespeare = data / "shakespeare/train.txt"
        self.questions = data / "banking77/train.csv"
        self.tokenizer = hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
        packages = [importlib.util.find_spec(name) for name in ["torch", "transformers"]]
        roots = [Path(package.origin).parent for package in packages if package and package.origin]
        code = [file.read_text() for root in roots for file in sorted(root.rglob("*.py"))]
        self.code = self.documents("code", code)
        self.speeches = self.documents("speeches", self.shakespeare.read_text().split("\n\n"))

    def documents(self, name: str, texts: list[str]) -> Path:
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return path

    def epoch(self, program: Path, *flags: object) -> tuple[dict[str, Any], float]:
        """Returns the first epoch's line, and the peak MB."""
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        _, peak = measured(self.folder, program, *flags, "--out", self.folder / "run")
        return epoch_lines(self.folder)[0], peak

    def shares(self) -> None:
        weights = {self.code: 0.9, self.shakespeare: 0.07, self.questions: 0.03}
        print("\n| mixture | tokens | shares | worst, of its weight |\n|---|---|---|---|")
        for strategy in ["first-exhausted", "all-exhausted"]:
            mix = [f"{path}={weight}" for path, weight in weights.items()]
            flags = ["--mix", *mix, "--stopping-strategy", strategy, "--tokenizer", self.tokenizer, "-w", 2]
            line, _ = self.epoch(PACK, *flags)
            shares = [line["sources"][str(path)] / line["tokens"] for path in weights]
            worst = max(abs(share / weight - 1) for share, weight in zip(shares, weights.values(), strict=True))
            print(f"| {strategy} | {line['tokens']:,} | {', '.join(f'{one:.4f}' for one in shares)} | {worst:.2%} |")

    def padding(self) -> None:
        print("\n| best fit | tokens | padding |\n|---|---|---|")
        for path in [self.speeches, self.questions, self.code]:
            line, _ = self.epoch(PACK, "--train", path, "--tokenizer", self.tokenizer, "--best-fit", "-w", 2)
            print(f"| {path.name} | {line['tokens']:,} | {1 - line['tokens'] / (line['rows'] * CONTEXT):.2%} |")

    def flat(self) -> None:
        print("\n| peak MB for one file of | 60 MB | 600 MB | ratio |\n|---|---|---|---|")
        paths = [self.folder / f"{copies}.txt" for copies in [60, 600]]
        for path in paths:
            path.write_bytes(self.shakespeare.read_bytes() * int(path.stem))
        for title, flags in {"bytes": [], "GPT-2's tokens": ["--tokenizer", self.tokenizer, "--cache-mb", 32]}.items():
            small, large = (self.epoch(PACK, "--train", path, "-w", 2, *flags)[1] for path in paths)
            print(f"| {title} | {small:.0f} | {large:.0f} | {large / small:.2f} |", flush=True)

    def activations(self) -> None:
        def peak(*flags: object) -> float:
            shape = ["--layers", 6, "--width", 192, "--context", 256, "--steps", 2, "--threads-per-worker", 2]
            return measured(self.folder, GPT, "--train", self.shakespeare, *shape, *flags)[1]

        rest = peak("--batch-size", 1)
        print(f"\n| 64 sequences of 256 tokens | MB beyond the {rest:.0f} of one sequence | ratio |\n|---|---|---|")
        cases = ["--micro-batches 1", "--micro-batches 16", "--micro-batches 1 --recompute"]
        peaks = {flags: peak("--batch-size", 64, *flags.split()) - rest for flags in cases}
        for flags, found in peaks.items():
            print(f"| {flags} | {found:.0f} | {found / peaks[cases[0]]:.2f} |", flush=True)

    def loading(self) -> None:
        generator = np.random.default_rng(0)
        tables = self.folder / "tables"
        tables.mkdir()
        tokens = generator.integers(50257, size=(4, 8_000_000), dtype=np.int32)
        tokens.astype(np.uint16).tofile(self.folder / "tokens.bin")
        for at, own in enumerate(tokens):
            ends = np.unique([0, *generator.integers(len(own), size=len(own) // 700), len(own)])
            table = pa.table({"input_ids": pa.ListArray.from_arrays(ends.astype(np.int32), own)})
            pq.write_table(table, tables / f"{at}.parquet", row_group_size=1000)

        def ours(path: Path) -> Callable[[], float]:
            flags = ["--train", path, "--input", "input_ids", "--cache-mb", 0, "-w", 2]
            return lambda: tokens.size / float(measured(self.folder, PACK, *flags)[0])

        def theirs(processes: int) -> Callable[[], float]:
            command = [sys.executable, CHECKOUT / "benches/peers/grouping.py", tables, processes]
            return lambda: tokens.size / float(json.loads(measured(self.folder, *command)[0])["seconds"])

        entrants = {
            "epochflow, Parquet": ours(tables),
            "datasets, 2 processes": theirs(2),
            "epochflow, .bin": ours(self.folder / "tokens.bin"),
            "datasets, 1 process": theirs(1),
        }
        rates = {name: statistics.median(found) for name, found in in_turns("loading", entrants, self.rounds).items()}
        best = max(found for name, found in rates.items() if name.startswith("datasets"))
        print("\n| to packed batches | million tokens/s | × the better datasets |\n|---|---|---|")
        for name, found in sorted(rates.items()):
            print(f"| {name} | {found / 1e6:.1f} | {found / best:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of shakespeare and banking77")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(Path(name), args.data.resolve(), args.rounds)
        for part in args.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
