"""Processes in network namespaces of its own, on links whose rates `tc tbf` sets, beside DDP and the scaling model.

It needs root and iproute2. Both are timed after a warm-up, which for epochflow is the first of three epochs.
Neither saves checkpoints. Run nothing else meanwhile.
"""

import argparse
import gzip
import re
import secrets
import statistics
import struct
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import scaling
from namespaces import Hosts, network
from programs import DEADLINE_SECONDS, Programs, waiting_peer, write_tokens
from turns import Entrants, figure, in_turns

MEGABITS = [10_000, 1000, 100]
WIRES = ["f32", "bf16"]
# With its default of 25 MB, DDP has one bucket for nearly all of these models, and so overlaps nothing.
DDP: dict[str, Sequence[object]] = {"DDP": ["--bucket-mb", 1], "DDP, bf16 hook": ["--bucket-mb", 1, "--bf16-hook"]}
GPT_SHAPE = ["--vocabulary", 4096, "--context", 128, "--dropout", 0.1, "--batch-size", 16]


def limit(hosts: Hosts, megabits: int) -> None:
    """An idle link may save up a millisecond's bytes, or one of TCP's segments of 64 KiB if that is more."""
    tbf = ["tbf", "rate", f"{megabits}mbit", "burst", max(125 * megabits, 72_000), "latency", "50ms"]
    for host, _ in hosts:
        command = ["tc", "-n", host, "qdisc", "replace", "dev", "eth0", "root", *map(str, tbf)]
        subprocess.run(command, check=True, timeout=DEADLINE_SECONDS)


def write_digits(mnist: Path, folder: Path, steps: int) -> list[object]:
    rows = 1024 * steps
    for name, header, width in [("train-images-idx3-ubyte", 16, 784), ("train-labels-idx1-ubyte", 8, 1)]:
        whole = gzip.decompress((mnist / f"{name}.gz").read_bytes())
        (folder / name).write_bytes(whole[:4] + struct.pack(">I", rows) + whole[8 : header + rows * width])
    return ["--train", folder / "train-images-idx3-ubyte"]


def write_gpt_data(folder: Path, steps: int) -> list[object]:
    return ["--train", write_tokens(folder, 4096, steps * 16 * 128), *GPT_SHAPE]


@dataclass
class Workload:
    program: str
    # It writes the data for so many steps into a folder, and gives the flags that train on that.
    write: Callable[[Path, int], Sequence[object]]
    peer: Sequence[object]
    batch: int
    model: scaling.Model

    def steps(self, megabits: int | None) -> int:
        """Returns the steps of an epoch."""
        return 3 if megabits == 100 else 20

    def ours(self, hosts: Hosts, processes: int, wire: str, megabits: int | None) -> float:
        programs = Programs(
            hosts=hosts if megabits else (), variables={"EPOCHFLOW_TOKEN": secrets.token_hex(16)}, saves=False
        )
        if megabits:
            limit(hosts, megabits)
        with tempfile.TemporaryDirectory() as name:
            flags = [
                *self.write(Path(name), self.steps(megabits)),
                "--epochs",
                3,
                "--wire",
                wire,
                "--threads-per-worker",
                1,
            ]
            printed = programs.train(Path(name), processes, *flags, program=self.program)
        epochs = re.findall(r"^epoch [23]/3: (\d+) rows, (?:(\d+) tokens, )?.* (\d+) \w+/s", printed, re.MULTILINE)
        return statistics.harmonic_mean([int(rate) * int(rows) / int(tokens or rows) for rows, tokens, rate in epochs])


def on_link(hosts: Hosts, megabits: int, turn: Callable[[], float]) -> float:
    limit(hosts, megabits)
    return turn()


def compare(work: Workload, hosts: Hosts, rates: Sequence[int], rounds: int) -> None:
    entrants: Entrants = {"loopback": partial(work.ours, hosts, 2, "f32", None)}
    entrants |= {f"{wire} {rate}": partial(work.ours, hosts, 2, wire, rate) for rate in rates for wire in WIRES}
    with ExitStack() as stack:
        limit(hosts, max(MEGABITS))
        peer = [*work.peer, "--namespaces", *(name for name, _ in hosts[:2])]
        for name, flags in DDP.items():
            for megabits in rates:
                turn = stack.enter_context(waiting_peer(*peer, *flags, "--steps", work.steps(megabits)))
                entrants[f"{name} {megabits}"] = partial(on_link, hosts, megabits, turn)
        found = {name: statistics.median(all) for name, all in in_turns(work.program, entrants, rounds).items()}

    print(f"\n`{work.program}` takes {figure(found['loopback'])} rows/s on loopback.\n")
    print(f"| Mbit/s | --wire | rows/s | × loopback | the model | {' | '.join(DDP)} | × the better DDP |")
    print("|---" * (6 + len(DDP)) + "|")
    for megabits in rates:
        theirs = [found[f"{name} {megabits}"] for name in DDP]
        for wire in WIRES:
            ours = found[f"{wire} {megabits}"]
            compute = work.batch / found["loopback"]
            modelled = compute / work.model.step_seconds(compute, 2, megabits, wire)
            cells = [f"{megabits:,}", wire, figure(ours), f"{ours / found['loopback']:.2f}", f"{modelled:.2f}"]
            print(f"| {' | '.join([*cells, *map(figure, theirs)])} | {ours / max(theirs):.2f} |", flush=True)


def more_hosts(work: Workload, hosts: Hosts) -> None:
    """The link is so slow that it does not matter how few cores the processes share."""
    print(f"\n| `{work.program}` at 100 Mbit/s, processes | ms a step | the model |\n|---|---|---|")
    compute = 2 * work.batch / work.ours(hosts, 2, "f32", None)
    for processes in [4, len(hosts)]:
        seconds = work.batch / work.ours(hosts, processes, "f32", 100)
        modelled = work.model.step_seconds(compute / processes, processes, 100, "f32")
        print(f"| {processes} | {1e3 * seconds:.0f} | {1e3 * modelled:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabits", type=int, nargs="+", default=MEGABITS)
    parser.add_argument("--programs", nargs="+", default=["autoencoder", "gpt"])
    args = parser.parse_args()
    digits = partial(write_digits, args.mnist)
    workloads = [
        Workload("autoencoder", digits, ["autoencoder.py", "--mnist", args.mnist], 1024, scaling.AUTOENCODER),
        Workload("gpt", write_gpt_data, ["gpt.py", *GPT_SHAPE], 16, scaling.GPT),
    ]
    with network(8) as (_, hosts):
        for work in workloads:
            if work.program in args.programs:
                compare(work, hosts, args.megabits, args.rounds)
        more_hosts(workloads[0], hosts)


if __name__ == "__main__":
    main()
