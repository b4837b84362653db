"""What the checks of clusters share: programs that end with the script, waits with a deadline, and the run to match."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
EPOCHFLOW, AUTOENCODER = (CHECKOUT / "target/release" / name for name in ["epochflow", "autoencoder"])
DEADLINE_SECONDS = 300


@contextmanager
def running(log: Path, *command: object, **variables: str) -> Iterator["subprocess.Popen[bytes]"]:
    """Starts a command whose output goes to `log`, and which runs in that file's directory."""
    with log.open("w") as output:
        words = list(map(str, command))
        environment = os.environ | variables
        child = subprocess.Popen(words, cwd=log.parent, env=environment, stdout=output, stderr=output)
    try:
        yield child
    except BaseException:
        print(log.read_text()[-3000:])
        raise
    finally:
        child.kill()
        child.wait()


def run(log: Path, *command: object, **variables: str) -> None:
    with running(log, *command, **variables) as child:
        check(child.wait(DEADLINE_SECONDS) == 0, f"{command[0]} succeeds")


def check(holds: bool, claim: str) -> None:
    if not holds:
        raise SystemExit(f"error: it is not true that {claim}")


def wait_until(done: Callable[[], bool], what: str) -> float:
    """Returns the seconds that it waited."""
    started = time.monotonic()
    while not done():
        check(time.monotonic() < started + DEADLINE_SECONDS, f"{what} in time")
        time.sleep(0.005)
    return time.monotonic() - started


def steps(directory: Path) -> int:
    path = directory / "steps.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def check_same(directory: Path, whole: Path, *others: str) -> None:
    for name in ["model.safetensors", "steps.jsonl", *others]:
        check((directory / name).read_bytes() == (whole / name).read_bytes(), f"{directory.name} has the same {name}")
