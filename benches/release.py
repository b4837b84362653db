"""Today's programs beside those of a release: the same samples and first loss, resumes of its runs, and speed in turns.

--release names a folder with that commit's four programs and `examples/bench_step`, such as its `target/release`.
Run nothing else meanwhile.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from programs import Programs, epoch_lines, rate
from turns import in_turns

# Each program's flags, and the steps after which the release stops, which are within an epoch.
RUNS = {
    "autoencoder": ("--epochs 2 --batch-size 500", 17),
    "classifier": ("--epochs 2", 50),
    "wide_and_deep": ("--epochs 1 --batch-size 4096", 50),
    "river": ("--epochs 3 --pretrain-steps 10", 13),
}
LAYOUTS = {"-w 1": (1, 1), "-w 2": (1, 2), "-n 2": (2, 1)}


def results(directory: Path) -> dict[Path, bytes]:
    run = directory / "run"
    files = [run / "model.safetensors", run / "steps.jsonl", *sorted((run / "samples").iterdir())]
    return {file.relative_to(run): file.read_bytes() for file in files}


def compare_runs(release: Programs, today: Programs, program: str) -> None:
    own, stop = RUNS[program]
    flags = [*own.split(), "--micro-batches", 4, "--log-samples", "--resume", "--checkpoint-every", stop]
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name) / part for part in ["release", "threads", "processes", "resumed"]]
        for folder in folders:
            folder.mkdir()
        theirs, threads, processes, resumed = folders
        release.train(theirs, 1, *flags, "-w", 2, program=program)
        today.train(threads, 1, *flags, "-w", 2, program=program)
        today.train(processes, 2, *flags, program=program)
        release.train(resumed, 1, *flags, "-w", 2, "--max-steps", stop, program=program)
        today.train(resumed, 1, *flags, "-w", 3, program=program)
        expected = results(theirs)
        steps = expected[Path("steps.jsonl")].count(b"\n")
        if steps <= stop:
            sys.exit(f"error: {program} ends after {steps} steps, so stopping it after {stop} shows nothing")
        if results(threads) != results(processes):
            sys.exit(f"error: {program} has other bytes on two processes than on two threads")
        for folder in [threads, resumed]:
            # Kernels may round otherwise than the release's, and that adds up over the steps.
            found = results(folder)
            losses = [json.loads(one[Path("steps.jsonl")].splitlines()[0])["loss"] for one in [found, expected]]
            has_samples = all(found[file] == expected[file] for file in expected if file.parent.name == "samples")
            if not has_samples or not math.isclose(losses[0], losses[1], rel_tol=1e-5):
                sys.exit(f"error: {program} differs from the release in the run called {folder.name!r}")
    print(
        f"{program}: the same samples on -w 2, on -n 2, and resumed on -w 3 after {stop} of {steps} steps", flush=True
    )


def autoencoder(batch: int, programs: Programs, processes: int, workers: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        programs.train(Path(name), processes, "--epochs", 4, "--batch-size", batch, "-w", workers)
        return rate(Path(name))


def empty_steps(programs: Programs, processes: int, workers: int) -> float:
    flags = ["--bytes", 4096, "--batches", 3000, "--epochs", 2, "-w", workers, "--threads-per-worker", 1]
    with tempfile.TemporaryDirectory() as name:
        programs.train(Path(name), processes, *flags, program="examples/bench_step")
        line = epoch_lines(Path(name))[1]
        return float(line["steps"] / line["seconds"])


def compare_speed(release: Programs, today: Programs, rounds: int) -> None:
    jobs: list[tuple[str, Callable[[Programs, int, int], float], list[str]]] = [
        ("autoencoder, batch 1024, rows/s", partial(autoencoder, 1024), ["-w 2", "-n 2"]),
        ("autoencoder, batch 128, rows/s", partial(autoencoder, 128), ["-w 2", "-n 2"]),
        ("empty steps/s", empty_steps, list(LAYOUTS)),
    ]
    print("\n| median | | release | today | ratio | range of the turns' ratios |\n|---|---|---|---|---|---|")
    for title, job, layouts in jobs:
        for layout in layouts:
            entrants = {
                "release": partial(job, release, *LAYOUTS[layout]),
                "today": partial(job, today, *LAYOUTS[layout]),
            }
            theirs, ours = in_turns(f"{title}, {layout}", entrants, rounds).values()
            ratios = [now / before for now, before in zip(ours, theirs, strict=True)]
            medians = " | ".join(f"{statistics.median(rates):,.0f}" for rates in [theirs, ours])
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"| {title} | {layout} | {medians} | {statistics.median(ratios):.2f} | {spread} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--release", type=Path, required=True, help="the folder of the release's programs")
    parser.add_argument("--rounds", type=int, default=7, help="0 compares only the runs")
    args = parser.parse_args()
    release = Programs(args.release.resolve())
    for program in RUNS:
        compare_runs(release, Programs(), program)
    if args.rounds > 0:
        compare_speed(release, Programs(), args.rounds)


if __name__ == "__main__":
    main()
