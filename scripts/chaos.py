"""Hits a launched run with faults at random moments, and compares it with a calm run.

It kills, pauses and freezes processes, changes their number, damages checkpoints and logs, and fills the disk. That
disk is a tmpfs in a mount namespace of its own, and all else is on loopback.
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq

from clusters import AUTOENCODER, DEADLINE_SECONDS, EPOCHFLOW, check, run, running, steps, wait_until

FLAGS = "--batch-size 100 --micro-batches 4 --validation-split 0.3 --log-samples --eval-every 20 --checkpoint-every 4"
TIMEOUT = 5
MOMENTS = ["starting", "training", "evaluating", "saving"]
FAULTS = {"kill": 8, "checkpoint": 3, "log": 3, "disk": 3, "pause": 2, "freeze": 1}
LOGS = ["steps.jsonl", "epochs.jsonl", "evaluations.jsonl", "files.jsonl", "samples.jsonl"]


class Chaos:
    def __init__(self, folder: Path, seed: int) -> None:
        self.log = folder / "launch.log"
        self.run = folder / "disk/run"
        self.hosts = folder / "hosts"
        self.random = random.Random(seed)
        # When the newest start began.
        self.started = 0.0
        self.resize(2)

    def resize(self, processes: int) -> None:
        self.hosts.write_text(f"localhost slots={processes}\n")

    def starts(self) -> int:
        """Counts the starts whose processes all exist."""
        lines = re.findall(r"process (\d+) of (\d+) is pid", self.log.read_text())
        return sum(int(index) + 1 == int(count) for index, count in lines)

    def pids(self) -> list[int]:
        found = re.findall(r"process \d+ of (\d+) is pid (\d+)", self.log.read_text())
        return [int(pid) for _, pid in found[-int(found[-1][0]) :]]

    def checkpoints(self) -> list[Path]:
        return sorted(self.run.glob("checkpoints/step-*[0-9]"))

    def wait_for_step(self) -> None:
        """Waits for a step of the newest start, which first takes the log back to its checkpoint."""
        wait_until(lambda: self.stamp("run.json") > self.started, "it resumes")
        wait_until(lambda: self.stamp(".training") > self.started and steps(self.run) > 0, "it takes a step")

    def stamp(self, name: str) -> float:
        return (self.run / name).stat().st_mtime if (self.run / name).exists() else 0.0

    def wait_for(self, moment: str) -> None:
        if moment == "starting":
            return time.sleep(self.random.uniform(0, 0.7))
        self.wait_for_step()
        if moment == "training":
            time.sleep(self.random.uniform(0, 0.6))
        elif moment == "saving":
            wait_until((self.run / "checkpoints/.unfinished").exists, "it saves")
        else:
            evaluations = self.stamp("evaluations.jsonl")
            wait_until(
                lambda: self.last_step() % 20 == 19 or self.stamp("evaluations.jsonl") > evaluations, "it scores"
            )
            time.sleep(self.random.uniform(0, 0.05))

    def last_step(self) -> int:
        return int(re.findall(rb'"step":(\d+),', (self.run / "steps.jsonl").read_bytes()[-2000:])[-1])

    def damage(self, path: Path) -> None:
        content = bytearray(path.read_bytes())
        if content and self.random.random() < 0.5:
            content[self.random.randrange(len(content))] = 0
        else:
            del content[len(content) * self.random.randint(80, 99) // 100 :]
        path.write_bytes(content)

    def damage_and_kill(self, fault: str) -> None:
        """Process 0 stands still meanwhile, so that an older checkpoint is sure to be whole."""
        self.wait_for_step()
        wait_until(lambda: len(self.checkpoints()) >= 2, "it has two checkpoints")
        # The disk is too small for all the damaged checkpoints that are kept.
        for kept in self.run.glob("damaged/*-step-*"):
            shutil.rmtree(kept)
        first = self.pids()[0]
        os.kill(first, signal.SIGSTOP)
        wait_until(lambda: ") T " in Path(f"/proc/{first}/stat").read_text(), "it stops")
        if fault == "log":
            self.damage(self.run / self.random.choice(LOGS))
        else:
            self.damage(self.random.choice(sorted(self.checkpoints()[-1].iterdir())))
        os.kill(first, signal.SIGKILL)

    def fill_disk(self) -> None:
        self.wait_for_step()
        failures = self.log.read_text().count("No space left")
        filler = self.run.with_name("filler")
        with filler.open("wb", buffering=0) as file:

            def has_failed() -> bool:
                # Pruning makes room again.
                with suppress(OSError):
                    while file.write(bytes(1 << 20)):
                        pass
                return self.log.read_text().count("No space left") > failures

            wait_until(has_failed, "a write fails")
        filler.unlink()

    def strike(self, fault: str, moment: str) -> float:
        """Returns the time of the fault, once any restart has begun."""
        self.wait_for("training" if moment == "starting" and fault != "kill" else moment)
        starts = self.starts()
        victim = self.random.choice(self.pids())
        if fault == "pause":
            os.kill(victim, signal.SIGSTOP)
            time.sleep(self.random.uniform(0.1, TIMEOUT / 3))
            os.kill(victim, signal.SIGCONT)
            check(self.starts() == starts, "a short pause is no failure")
            return time.time()
        if fault == "disk":
            self.fill_disk()
        elif fault in ["checkpoint", "log"]:
            self.damage_and_kill(fault)
        else:
            if fault == "kill" and self.random.random() < 0.7:
                self.resize(self.random.randint(1, 4))
            os.kill(victim, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        struck = time.time()
        wait_until(lambda: self.starts() > starts, "it restarts")
        self.started = time.time()
        return struck


def check_results(folder: Path, run_folder: Path) -> None:
    whole = folder / "whole"
    for name in ["model.safetensors", "eval.json"]:
        check((run_folder / name).read_bytes() == (whole / name).read_bytes(), f"{name} is the same")
    check(pq.read_table(run_folder / "samples").equals(pq.read_table(whole / "samples")), "the samples are the same")
    for name in ["steps.jsonl", "evaluations.jsonl"]:
        ours, calm = ((one / name).read_text().splitlines() for one in [run_folder, whole])
        kept = set(ours)
        check(ours == [line for line in calm if line in kept], f"{name} has only the calm run's lines, in order")
        check(ours == calm or any(run_folder.glob(f"damaged/*-{name}")), f"only damage has cost {name} lines")
    with running(folder / "audit.log", EPOCHFLOW, "audit", run_folder) as audit:
        audit.wait(DEADLINE_SECONDS)
        verdicts = (folder / "audit.log").read_text()
        check("FAILED" not in verdicts and (audit.returncode == 0 or "is damaged" in verdicts), "no epoch has failed")


def strike_all(folder: Path, count: int, seed: int) -> None:
    chaos = Chaos(folder, seed)
    faults = chaos.random.choices(list(FAULTS), list(FAULTS.values()), k=count)
    moments = chaos.random.choices(MOMENTS, k=count)
    program = [AUTOENCODER, *FLAGS.split(), "--steps", 10**6, "--timeout", TIMEOUT, "--keep-checkpoints", 3, "--resume"]
    launch = [EPOCHFLOW, "launch", "-h", "hosts", "--min-processes", 1, "--max-restarts", 2 * count, "--"]
    pauses = []
    with running(chaos.log, *launch, *program, "--out", chaos.run) as launcher:
        wait_until(lambda: chaos.starts() > 0, "it starts")
        for fault, moment, following in zip(faults, moments, [*moments[1:], "the end"], strict=True):
            struck = chaos.strike(fault, moment)
            if following != "starting":
                chaos.wait_for_step()
                pauses += [time.time() - struck] if fault == "kill" else []
        launcher.terminate()
        check(launcher.wait(DEADLINE_SECONDS) == 1, "a signal ends the launcher")
    program += ["--max-steps", chaos.last_step() + 20]
    run(folder / "end.log", *launch, *program, "--out", chaos.run)
    run(folder / "whole.log", *program, "-w", 2, "--out", "whole")
    check_results(folder, chaos.run)
    sizes = Counter(re.findall(r"process 0 of (\d+)", chaos.log.read_text()))
    print(f"{count} faults in {program[-1]} steps, {json.dumps(Counter(faults))}")
    print(f"Starts by processes: {json.dumps(sizes, sort_keys=True)}")
    print("The model and the samples are those of the calm run, and so is every line that the logs have kept.")
    print(f"From a kill to the next step: median {statistics.median(pauses):.2f} s, at most {max(pauses):.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--in-namespace", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.in_namespace:
        disk = args.in_namespace / "disk"
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", disk], check=True, timeout=DEADLINE_SECONDS)
        return strike_all(args.in_namespace, args.faults, args.seed)
    with tempfile.TemporaryDirectory() as name:
        command = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv, "--in-namespace", name]
        status = subprocess.run(command, check=False).returncode
    sys.exit(status)


if __name__ == "__main__":
    main()
