"""Runs the built programs and their peers, and reads their logs."""

import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

CHECKOUT = Path(__file__).resolve().parent.parent
DEADLINE_SECONDS = 600


@contextmanager
def waiting_peer(script: object, *flags: object) -> Iterator[Callable[[], float]]:
    """Starts a peer that warms up once and then sleeps. Each call of the result has it measure its rate again."""
    command = [sys.executable, CHECKOUT / "benches/peers" / str(script), *flags, "--turns"]
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as peer:

        def answer() -> bytes:
            assert peer.stdout
            if not select.select([peer.stdout], [], [], DEADLINE_SECONDS)[0]:
                peer.kill()
            return peer.stdout.readline() or sys.exit(f"error: {script} does not answer")

        def turn() -> float:
            assert peer.stdin
            peer.stdin.write(b"\n")
            return float(json.loads(answer())["rows_per_s"])

        answer()
        yield turn


def write_tokens(folder: Path, vocabulary: int, count: int) -> Path:
    """Writes generated tokens as nanoGPT does. The end token that `gpt` adds makes up the count."""
    path = folder / "tokens.bin"
    np.random.default_rng(0).integers(vocabulary, size=count - 1, dtype=np.uint16).tofile(path)
    return path


def measured(folder: Path, *command: object, seconds: int = DEADLINE_SECONDS) -> tuple[str, float]:
    """Returns a command's output, and the peak MB of its largest process."""
    words = list(map(str, ["/usr/bin/time", "-qf", "%M", "-o", folder / "peak", *command]))
    done = subprocess.run(words, check=False, capture_output=True, text=True, timeout=seconds)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout, int((folder / "peak").read_text()) * 1024 / 1e6


@dataclass
class Programs:
    """Where they are, and the variables that they get besides ours."""

    directory: Path = CHECKOUT / "target/release"
    variables: dict[str, str] = field(default_factory=dict)
    # With these, each process runs in a network namespace, at that one's address.
    hosts: Sequence[tuple[str, str]] = ()
    # The processes run under this command, if there is one.
    wrapper: Sequence[object] = ()
    # Without a run directory there are no checkpoints.
    saves: bool = True

    @contextmanager
    def start(
        self, directory: Path, processes: int, program: str, *flags: object
    ) -> Iterator[list["subprocess.Popen[str]"]]:
        """The run directory is `run` in `directory`. Any process that is left at the end is killed."""
        hostfile = directory / "hosts"
        with ExitStack() as stack:
            listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(processes)]
            local = [f"127.0.0.1:{listener.getsockname()[1]}\n" for listener in listeners]
        hostfile.write_text("".join([f"{address}:2101\n" for _, address in self.hosts[:processes]] or local))
        command = [*self.wrapper, self.directory / program, *flags, "-n", processes, "-h", hostfile]
        if self.saves:
            command += ["--out", directory / "run"]
        with ExitStack() as stack:
            children = []
            for index in range(processes):
                words, variables = [*map(str, command), "-p", str(index)], os.environ | self.variables
                if self.hosts:
                    words = ["ip", "netns", "exec", self.hosts[index][0], *words]
                children.append(
                    subprocess.Popen(words, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
                )
                stack.callback(children[-1].wait, DEADLINE_SECONDS)
                stack.callback(children[-1].kill)
            yield children

    def train(self, directory: Path, processes: int, *flags: object, program: str = "autoencoder") -> str:
        """Returns what the processes have printed."""
        printed = ""
        with self.start(directory, processes, program, *flags) as children:
            for child in children:
                _, messages = child.communicate(timeout=DEADLINE_SECONDS)
                if child.returncode != 0:
                    sys.exit(messages)
                printed += messages
        return printed


train = Programs().train


def epoch_lines(directory: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (directory / "run/epochs.jsonl").read_text().splitlines()]


def rate(directory: Path) -> float:
    """Rows a second, from opening the files to the last step."""
    lines = epoch_lines(directory)
    opening = json.loads((directory / "run/run.json").read_text())["open_seconds"]
    return float(sum(line["rows"] for line in lines) / (opening + sum(line["seconds"] for line in lines)))
