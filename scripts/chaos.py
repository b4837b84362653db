"""Kills a launched run's processes at random moments and changes their number, and compares it with a calm run.

All is on loopback. It prints the time from a kill to the next step.
"""

import argparse
import os
import random
import re
import signal
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq

from clusters import AUTOENCODER, DEADLINE_SECONDS, EPOCHFLOW, check, check_same, run, running, steps, wait_until

FLAGS = "--batch-size 100 --micro-batches 4 --validation-split 0.3 --log-samples --eval-every 20 --checkpoint-every 4"
MOMENTS = ["starting", "training", "evaluating", "saving"]


class Chaos:
    def __init__(self, folder: Path, seed: int) -> None:
        self.log = folder / "launch.log"
        self.run = folder / "run"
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

    def wait_for_step(self) -> None:
        """Waits for a step of the newest start, which first takes the log back to its checkpoint."""
        wait_until(lambda: (self.run / "run.json").exists() and self.stamp("run.json") > self.started, "it resumes")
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
            wait_until(lambda: steps(self.run) % 20 == 0, "it evaluates")
            time.sleep(self.random.uniform(0, 0.05))

    def kill(self, moment: str, changes_count: bool) -> float:
        """Returns the time of the kill, once the next start has begun."""
        self.wait_for(moment)
        starts = self.starts()
        pids = re.findall(r"process \d+ of (\d+) is pid (\d+)", self.log.read_text())
        victim = self.random.choice(pids[-int(pids[-1][0]) :])[1]
        if changes_count:
            self.resize(self.random.randint(1, 4))
        os.kill(int(victim), signal.SIGKILL)
        killed = time.time()
        wait_until(lambda: self.starts() > starts, "it restarts")
        self.started = time.time()
        return killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    program = [AUTOENCODER, *FLAGS.split(), "--steps", 14 * args.kills + 40]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        chaos = Chaos(folder, args.seed)
        pauses = []
        moments = chaos.random.choices(MOMENTS, k=args.kills)
        launch = [EPOCHFLOW, "launch", "-h", "hosts", "--min-processes", 1, "--max-restarts", args.kills, "--"]
        with running(chaos.log, *launch, *program, "--out", "run") as launcher:
            wait_until(lambda: chaos.starts() > 0, "it starts")
            for moment, following in zip(moments, [*moments[1:], "the end"], strict=True):
                killed = chaos.kill(moment, changes_count=chaos.random.random() < 0.5)
                if following != "starting":
                    chaos.wait_for_step()
                    pauses.append(time.time() - killed)
            check(launcher.wait(DEADLINE_SECONDS) == 0, "the launcher succeeds")
        run(folder / "whole.log", *program, "-w", 2, "--out", "whole")
        check_same(chaos.run, folder / "whole", "evaluations.jsonl", "eval.json")
        logs = [pq.read_table(folder / one / "samples") for one in ["run", "whole"]]
        check(logs[0].equals(logs[1]), "the sample logs are the same")
        run(folder / "audit.log", EPOCHFLOW, "audit", "run")
        counts = Counter(re.findall(r"process 0 of (\d+)", chaos.log.read_text()))
    print(f"{args.kills} kills, {dict(Counter(moments))}; starts by processes, {dict(sorted(counts.items()))}")
    print("The model, the logs and the samples are those of the calm run.")
    print(f"From a kill to the next step: median {statistics.median(pauses):.2f} s, at most {max(pauses):.2f} s.")


if __name__ == "__main__":
    main()
