"""Checks epochflow's CUDA path against its CPU path, and then times it beside PyTorch. All data is generated or built in.

It needs this checkout, a Python with the CUDA wheel of torch 2.11.0, numpy and pyarrow, and the programs, which
may have been built on a machine with no GPU. It runs them on that wheel's libraries.
"""

import argparse
import gzip
import importlib.util
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "benches"))

from clusters import check, steps, wait_until
from programs import CHECKOUT, DEADLINE_SECONDS, Programs, epoch_lines, peer_rate
from turns import Entrants, compare
from workloads import write_clicks

CUDA = ["--device", "cuda"]
CASES = "examples/gpu_cases"
STEPS = 3
# Small enough for the CPU. Adam's first steps magnify rounding, so the rates are low.
CHECKED: dict[str, list[object]] = {
    "autoencoder": ["--batch-size", 100, "--lr", 1e-5],
    "classifier": ["--batch-size", 50, "--eval-batches", 1],
    "wide_and_deep": ["--batch-size", 100, "--deep_hidden_units", 32, "--eval-batches", 1, "--eval-batch-size", 100],
    "river": ["--segments", 4, "--pretrain-steps", 1, "--validation-days", 0, "--recurrent-dropout", 0.1],
}
# cuDNN's convolutions are in TF32.
TOLERANCE = {"f32": 2e-3, "tf32": 5e-3, "f16": 2e-2, "bf16": 5e-2}


def losses(programs: Programs, program: str, data: list[object], *starts: tuple[int, list[object]]) -> list[float]:
    """Returns the loss of each step and of the last evaluation. Each start has its own processes and flags."""
    with tempfile.TemporaryDirectory() as name:
        run = Path(name) / "run"
        for at, (processes, flags) in enumerate(starts):
            limit = ["--resume", "--max-steps", STEPS - len(starts) + at + 1]
            programs.train(Path(name), processes, *CHECKED[program], *data, *limit, *flags, program=program)
        lines = (run / "steps.jsonl").read_text().splitlines() + [path.read_text() for path in run.glob("eval.json")]
    return [json.loads(line)["loss"] for line in lines]


def small_clicks(folder: Path) -> list[object]:
    """Returns the flags for Outbrain's features with small tables, whose checkpoints take no time."""
    features = folder / "features.toml"
    clicks = folder / "clicks.parquet"
    text = (CHECKOUT / "pipelines/wide_and_deep/outbrain.toml").read_text()
    features.write_text(re.sub(r"buckets = [\d_]{4,}", "buckets = 999", text))
    write_clicks(clicks, 1000)
    return ["--features", features, "--train", clicks, "--eval", clicks]


def check_results(programs: Programs, gpus: int, clicks: list[object]) -> None:
    ways: dict[str, list[tuple[int, list[object]]]] = {
        "one worker": [(1, [*CUDA])],
        "one worker, in tf32": [(1, [*CUDA, "--precision", "tf32"])],
        "a worker for each GPU, in bf16": [(1, [*CUDA, "-w", gpus, "--precision", "bf16"])],
        "two processes, in f16": [(2, [*CUDA, "--precision", "f16"])],
        "workers that share a GPU, then the CPU, then a process for each GPU": [
            (1, [*CUDA, "-w", gpus + 1]),
            (1, []),
            (gpus, [*CUDA]),
        ],
    }
    for program in CHECKED:
        data = clicks if program == "wide_and_deep" else []
        expected = losses(programs, program, data, (1, []))
        for way, starts in ways.items():
            found = losses(programs, program, data, *starts)
            error = max(abs(one / other - 1) for one, other in zip(found, expected, strict=True))
            print(f"{program}, {way}: the losses are within {error:.1e} of the CPU's", flush=True)
            check(error < TOLERANCE[next((name for name in TOLERANCE if name in starts[0][1]), "f32")], "that is close")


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


def check_cases(programs: Programs, gpus: int, folder: Path) -> None:
    """Checks what the four programs do not use: NVRTC, attention, cuDNN's RNNs, bad classes and generators."""

    def ended(program: str, *flags: object, status: int = 0) -> "subprocess.CompletedProcess[str]":
        words = list(map(str, [programs.directory / program, *flags]))
        variables = os.environ | programs.variables
        done = subprocess.run(
            words, env=variables, capture_output=True, text=True, check=False, timeout=DEADLINE_SECONDS
        )
        check(done.returncode == status, f"{words} ends with {status}, after: {done.stdout}{done.stderr}")
        return done

    def case(name: str, *flags: object) -> tuple[float, str]:
        with tempfile.TemporaryDirectory() as out:
            messages = ended(CASES, "--case", name, *flags, "--out", out).stderr
            return json.loads((Path(out) / "epochs.jsonl").read_text())["loss"], messages

    print(ended("epochflow-tools", "probe", "cuda").stdout, end="")
    write_rnn(folder / "rnn.pt")
    module: list[object] = ["--module", folder / "rnn.pt"]
    for name, precision, flags in [
        ("kernels", "f32", []),
        ("kernels", "bf16", []),
        ("rnn", "f32", module),
        ("rnn-in-eval", "f32", module),
    ]:
        loss, messages = case(name, *flags, *CUDA, "--precision", precision)
        error = abs(loss / case(name, *flags)[0] - 1)
        print(f"{name} in {precision}: the loss is within {error:.1e} of the CPU's", flush=True)
        check(error < TOLERANCE[precision] and messages.count("contiguous chunk") <= 1, "that is close, and quiet")
    check("classes outside" in ended(CASES, "--case", "bad-class", *CUDA, status=2).stderr, "a bad class is named")
    first, second = (sorted(ended(CASES, "--case", "draws", *CUDA, "-w", gpus).stdout.split()) for _ in range(2))
    check(first == second and len(set(first)) == len(first), "each GPU draws its own numbers, and again the same")


def check_failures(programs: Programs) -> None:
    with tempfile.TemporaryDirectory() as name:
        with programs.start(Path(name), 2, "autoencoder", *CUDA, "--batch-size", 16, "--epochs", 10**6) as (
            first,
            second,
        ):
            wait_until(lambda: steps(Path(name) / "run") >= STEPS or first.poll() is not None, "it trains")
            second.kill()
            seconds = wait_until(lambda: first.poll() is not None, "the survivor ends")
            check(
                first.returncode == 1 and "process 1" in first.communicate()[1], "the survivor names the dead process"
            )
        print(f"The survivor of a kill ended after {seconds:.1f} s.")
    hidden = replace(programs, variables=programs.variables | {"CUDA_VISIBLE_DEVICES": "", "SIMULATED_GPUS": "0"})
    with tempfile.TemporaryDirectory() as name, hidden.start(Path(name), 1, "autoencoder", *CUDA) as (only,):
        check("no GPU" in only.communicate(timeout=DEADLINE_SECONDS)[1] and only.returncode == 2, "no GPU is an error")


def write_images(folder: Path, rows: int) -> Path:
    """Writes images in MNIST's form that are about as sparse."""
    rng = np.random.default_rng(0)
    path = folder / "train-images-idx3-ubyte.gz"
    pixels = rng.integers(0, 256, (rows, 784), np.uint8) * (rng.random((rows, 784), np.float32) < 0.2)
    path.write_bytes(gzip.compress(struct.pack(">4I", 0x803, rows, 28, 28) + pixels.tobytes(), 1))
    labels = struct.pack(">2I", 0x801, rows) + rng.integers(0, 10, rows, np.uint8).tobytes()
    (folder / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return path


def rate(programs: Programs, program: str, *flags: object) -> float:
    """Returns the rows per second after an epoch to warm up."""
    with tempfile.TemporaryDirectory() as name:
        programs.train(Path(name), 1, *flags, "--epochs", 2, program=program)
        line = epoch_lines(Path(name))[1]
    print(f"{program}: {line['time']}", file=sys.stderr)
    return float(line["rows_per_s"])


def benchmark(programs: Programs, gpus: int, rounds: int, device: str, scale: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        images = write_images(Path(name), int(240_000 * scale))
        clicks = Path(name) / "clicks.parquet"
        write_clicks(clicks, int(500_000 * scale))
        river: list[object] = ["--pretrain-steps", 0, "--validation-days", 0, "--stride", 30]
        workloads: list[tuple[str, int, int, list[object], list[object]]] = [
            ("autoencoder", 1024, 500, ["--train", images], ["--mnist", name]),
            ("autoencoder", 8192, 100, ["--train", images], ["--mnist", name]),
            ("wide_and_deep", 16384, 30, ["--train", clicks, "--lr", 0.05], []),
            ("river", 2 * gpus, 10, [*river, "--segments", 456], []),
        ]
        for program, batch, count, own, theirs in workloads:
            both = ["--device", device, "--batch-size", batch]
            ours = partial(rate, programs, program, *both, "-w", gpus, *own)
            peer = partial(
                peer_rate, f"{program}.py", *both, "--processes", gpus, "--steps", 1 + int(count * scale), *theirs
            )
            entrants: Entrants = {"epochflow": ours, "PyTorch": peer}
            if device == "cuda" and program != "river":
                entrants |= {
                    "epochflow, bf16": partial(ours, "--precision", "bf16"),
                    "PyTorch, bf16": partial(peer, "--bf16"),
                }
            compare(f"{program}, batch {batch}", entrants, [name for name in entrants if "PyTorch" in name], rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--programs", type=Path, default=Programs().directory, help="the directory of the built programs"
    )
    parser.add_argument("--rounds", type=int, default=3, help="of the benchmark; 0 only checks")
    parser.add_argument("--gpus", type=int, help="by default all")
    parser.add_argument("--libraries", type=Path, help="a directory that comes before the wheel's")
    parser.add_argument(
        "--rehearse", action="store_true", help="try the benchmark on the CPU; its figures mean nothing"
    )
    args = parser.parse_args()
    wheel = importlib.util.find_spec("torch") or sys.exit("error: this Python has no torch; install torch==2.11.0")
    folders = [args.libraries, Path(str(wheel.origin)).with_name("lib")]
    programs = Programs(
        args.programs.resolve(), {"LD_LIBRARY_PATH": ":".join(str(one.resolve()) for one in folders if one)}
    )
    if args.rehearse:
        return benchmark(programs, 1, 1, "cpu", 0.04)
    if not args.gpus:
        import torch

        args.gpus = torch.cuda.device_count() or sys.exit("error: PyTorch finds no GPU; check nvidia-smi")
        print(f"{args.gpus} × {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    if args.gpus == 1:
        print("With one GPU, NCCL is checked only on a sum of one rank.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(args.gpus))))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[: args.gpus])
    with tempfile.TemporaryDirectory() as name:
        check_results(programs, args.gpus, small_clicks(Path(name)))
        check_cases(programs, args.gpus, Path(name))
    check_failures(programs)
    print("All checks passed.", flush=True)
    if args.rounds:
        benchmark(programs, args.gpus, args.rounds, "cuda", 1)


if __name__ == "__main__":
    main()
