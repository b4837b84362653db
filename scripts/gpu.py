"""Checks epochflow's CUDA path against its CPU path. All data is generated or built in.

It needs this checkout, a Python with the CUDA wheel of torch 2.11.0, numpy, pyarrow and transformers, and the programs,
which may have been built on a machine with no GPU. It runs them on that wheel's libraries.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "benches"))

import gpu_machine
from clusters import check, steps, wait_until
from programs import CHECKOUT, DEADLINE_SECONDS, Programs
from workloads import write_clicks

CUDA = ["--device", "cuda"]
CASES = "examples/gpu_cases"
STEPS = 3
# These jobs are small enough for the CPU. Adam's first steps magnify rounding, so the rates are low.
JOBS = {
    "autoencoder": "autoencoder --batch-size 100 --lr 1e-5",
    "classifier": "classifier --batch-size 50 --eval-batches 1",
    "river": "river --segments 4 --pretrain-steps 1 --validation-days 0 --recurrent-dropout 0.1",
    "gpt": "gpt --layers 2 --width 32 --dropout 0.1 --ema 0.5 --eval-batches 1",
    "muon": "gpt --layers 2 --width 32 --optimizer muon --muon-lr 0.002 --recompute --eval-batches 1",
    "resnet": "resnet --side 48 --batch-size 24 --lr 1e-5 --eval-batches 1 --eval-batch-size 24",
    "two_towers": "examples/two_towers",
}
CLICKS = "wide_and_deep --batch-size 100 --deep_hidden_units 32 --eval-batches 1 --eval-batch-size 100"
TABLES = {"wide_and_deep": CLICKS, "sharded_tables": f"{CLICKS} --shard-tables"}
IMPORTED = ["bert", "tagger", "gpt2", "llama", "vit", "imported_resnet"]
PARTS = [*JOBS, *TABLES, *IMPORTED, "cases", "failures"]
# cuDNN's convolutions are in TF32.
TOLERANCE = {"f32": 2e-3, "tf32": 5e-3, "f16": 2e-2, "bf16": 5e-2}

# A start has a number of processes, and flags.
Start = tuple[int, Sequence[object]]


@dataclass
class Checks:
    programs: Programs
    gpus: int

    def ended(self, program: str, *flags: object, status: int = 0) -> "subprocess.CompletedProcess[str]":
        words = list(map(str, [self.programs.directory / program, *flags]))
        variables = os.environ | self.programs.variables
        done = subprocess.run(
            words, env=variables, capture_output=True, text=True, check=False, timeout=DEADLINE_SECONDS
        )
        check(done.returncode == status, f"{words} ends with {status}, after: {done.stdout}{done.stderr}")
        return done

    def results(self, job: Sequence[object], *starts: Start) -> dict[str, float]:
        """Returns each step's loss and any gradient norm, and the evaluation's loss. A start resumes the one before."""
        with tempfile.TemporaryDirectory() as name:
            run = Path(name) / "run"
            for at, (processes, flags) in enumerate(starts):
                limit = ["--resume", "--max-steps", STEPS - len(starts) + at + 1]
                self.programs.train(Path(name), processes, *job[1:], *limit, *flags, program=str(job[0]))
            lines = (run / "steps.jsonl").read_text().splitlines()
            lines += [path.read_text() for path in run.glob("eval.json")]
        logged = enumerate(map(json.loads, lines))
        return {f"{key} {at}": line[key] for at, line in logged for key in ["loss", "gradient_norm"] if key in line}

    def against_cpu(self, title: str, job: Sequence[object]) -> None:
        """`job` is a program with its flags."""
        ways: dict[str, list[Start]] = {
            "one worker": [(1, [*CUDA])],
            "one worker, in tf32": [(1, [*CUDA, "--precision", "tf32"])],
            "a worker for each GPU, in bf16": [(1, [*CUDA, "-w", self.gpus, "--precision", "bf16"])],
            "two processes, in f16": [(2, [*CUDA, "--precision", "f16"])],
            "workers that share a GPU, then the CPU, then a process for each GPU": [
                (1, [*CUDA, "-w", self.gpus + 1]),
                (1, []),
                (self.gpus, [*CUDA]),
            ],
        }
        expected = self.results(job, (1, []))
        for way, starts in ways.items():
            precision = next((name for name in TOLERANCE if name in starts[0][1]), "f32")
            check_close(f"{title}, {way}", self.results(job, *starts), expected, precision)

    def tables(self, title: str, folder: Path) -> None:
        """Trains Outbrain's features with small tables, whose checkpoints take no time."""
        features = folder / "features.toml"
        clicks = folder / "clicks.parquet"
        text = (CHECKOUT / "pipelines/wide_and_deep/outbrain.toml").read_text()
        features.write_text(re.sub(r"buckets = [\d_]{4,}", "buckets = 999", text))
        write_clicks(clicks, 1000)
        self.against_cpu(title, [*TABLES[title].split(), "--features", features, "--train", clicks, "--eval", clicks])

    def imported(self, title: str, folder: Path) -> None:
        """A GPU's dropout is not the CPU's, so with dropout one worker is compared with three."""
        name = title.removeprefix("imported_")
        for dropout in [0, 0.1]:
            saved = folder / f"saved-{dropout}"
            model = folder / f"model-{dropout}"
            command = [sys.executable, CHECKOUT / "tests/tiny_models.py", name, dropout, saved, folder]
            task = subprocess.check_output(list(map(str, command)), text=True, timeout=DEADLINE_SECONDS).split()
            self.ended("epochflow", "import", saved, *task, "--out", model, "--python", sys.executable)
            suffix = "" if "image-classification" in task else ".jsonl"
            data = ["--train", folder / f"train{suffix}", "--test", folder / f"test{suffix}"]
            job = ["finetune", "--model", model, *data, "--batch-size", 6, "--micro-batches", 3]
            if dropout:
                found, expected = (self.results(job, (1, [*CUDA, "-w", workers])) for workers in [3, 1])
                check_close(f"{title} with dropout, three workers and one", found, expected, "f32")
            else:
                self.against_cpu(title, job)

    def cases(self, folder: Path) -> None:
        """Checks what the programs do not use: NVRTC, cuDNN's RNNs, bad classes and generators."""

        def case(name: str, *flags: object) -> tuple[float, str]:
            with tempfile.TemporaryDirectory() as out:
                messages = self.ended(CASES, "--case", name, *flags, "--out", out).stderr
                return json.loads((Path(out) / "epochs.jsonl").read_text())["loss"], messages

        print(self.ended("epochflow-tools", "probe", "cuda").stdout, end="")
        write_rnn(folder / "rnn.pt")
        module: list[object] = ["--module", folder / "rnn.pt"]
        for name, precision, flags in [
            ("kernels", "f32", []),
            ("kernels", "bf16", []),
            ("rnn", "f32", module),
            ("rnn-in-eval", "f32", module),
        ]:
            loss, messages = case(name, *flags, *CUDA, "--precision", precision)
            check_close(f"{name} in {precision}", {"loss": loss}, {"loss": case(name, *flags)[0]}, precision)
            check(messages.count("contiguous chunk") <= 1, "cuDNN warns only once")
        refused = self.ended(CASES, "--case", "bad-class", *CUDA, status=2)
        check("classes outside" in refused.stderr, "a bad class is named")
        draws = partial(self.ended, CASES, "--case", "draws", *CUDA, "-w", self.gpus)
        first, second = (sorted(draws().stdout.split()) for _ in range(2))
        check(first == second and len(set(first)) == len(first), "each GPU draws its own numbers, and again the same")

    def failures(self, folder: Path) -> None:
        endless = ["autoencoder", *CUDA, "--batch-size", "16", "--epochs", "1000000"]
        with self.programs.start(folder, 2, *endless) as (first, second):
            wait_until(lambda: steps(folder / "run") >= STEPS or first.poll() is not None, "it trains")
            second.kill()
            seconds = wait_until(lambda: first.poll() is not None, "the survivor ends")
            check(first.returncode == 1 and "process 1" in first.communicate()[1], "it names the dead process")
        print(f"The survivor of a kill ended after {seconds:.1f} s.")
        hidden = self.programs.variables | {"CUDA_VISIBLE_DEVICES": "", "SIMULATED_GPUS": "0"}
        blind = replace(self, programs=replace(self.programs, variables=hidden))
        check("no GPU" in blind.ended("autoencoder", *CUDA, status=2).stderr, "no GPU is an error")

    def passes(self, part: str) -> bool:
        """A failure is printed, so that one run shows them all."""
        others: dict[str, Callable[[Path], None]] = {
            **{title: partial(self.tables, title) for title in TABLES},
            **{title: partial(self.imported, title) for title in IMPORTED},
            "cases": self.cases,
            "failures": self.failures,
        }
        try:
            with tempfile.TemporaryDirectory() as folder:
                if part in JOBS:
                    self.against_cpu(part, JOBS[part].split())
                else:
                    others[part](Path(folder))
        except (SystemExit, subprocess.SubprocessError) as failure:
            print(f"{part} FAILED: {failure}", file=sys.stderr, flush=True)
            return False
        return True


def check_close(title: str, found: dict[str, float], expected: dict[str, float], precision: str) -> None:
    """`found` may have more, since f16 always logs the gradient's norm."""
    errors = [abs(found[name] / value - 1) for name, value in expected.items()]
    print(f"{title}: the results differ by {max(errors):.1e} at most", flush=True)
    check(all(error < TOLERANCE[precision] for error in errors), f"{title}: {found} is close to {expected}")


def write_rnn(path: Path) -> None:
    import torch

    class Recurrent(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lstm = torch.nn.LSTM(8, 8, 2, batch_first=True)

        def forward(self, rows: torch.Tensor) -> torch.Tensor:
            outputs: torch.Tensor = self.lstm(rows)[0]
            return outputs

    torch.manual_seed(0)
    torch.jit.script(Recurrent()).save(str(path))


def main() -> None:
    parser = gpu_machine.arguments(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", type=int, default=1, help="how many parts run at once")
    args = parser.parse_args()
    checks = Checks(*gpu_machine.programs_and_gpus(args))
    if checks.gpus == 1:
        print("With one GPU, NCCL is checked only on a sum of one rank.")
    with ThreadPoolExecutor(args.jobs) as pool:
        failed = [
            part for part, passed in zip(args.parts, pool.map(checks.passes, args.parts), strict=True) if not passed
        ]
    if failed:
        sys.exit(f"error: these parts failed: {' '.join(failed)}")
    print("All checks passed.")


if __name__ == "__main__":
    main()
