"""Wide & Deep with sharded tables: its speed at Outbrain's size, and tables that no process can hold.

The second part needs 12 GB of memory and 35 GB in the temporary folder. Run nothing else meanwhile.
"""

import argparse
import filecmp
import re
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from programs import CHECKOUT, DEADLINE_SECONDS, Programs, train
from turns import compare
from workloads import BATCH, wide_and_deep, write_clicks

CAP_BYTES = 3 * 10**9
# Outbrain's three tables of width 128 have 650,000 rows. This makes all tables 4 GB.
GROWTH = 12
STEPS = 12


def speed(clicks: Path, rounds: int) -> None:
    for title, hidden, steps in [("5 × 1024", [1024] * 5, 8), ("256 and 128", [256, 128], 60)]:
        whole = partial(wide_and_deep, clicks, hidden, steps, 2, 1)
        entrants = {"-n 2 --shard-tables": partial(whole, "--shard-tables"), "-n 2": whole}
        compare(f"Wide & Deep, {title}", dict(entrants), ["-n 2"], rounds)


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def under_a_cap(folder: Path, clicks: Path) -> None:
    outbrain = (CHECKOUT / "pipelines/wide_and_deep/outbrain.toml").read_text()
    features = folder / "large.toml"
    features.write_text(re.sub(r"\d+(?=, embedding = 128)", lambda rows: str(GROWTH * int(rows[0])), outbrain))
    flags = ["--features", features, "--train", clicks, "--batch-size", BATCH, "--lr", 0.05, "--micro-batches", 8]
    flags += ["--deep_hidden_units", 256, 128, "--max-steps", STEPS, "--keep-checkpoints", 1, "--resume"]
    whole, sharded, refused = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(3))
    train(whole, 1, *flags, program="wide_and_deep")
    sizes = [path.stat().st_size / 1e9 for path in sorted(whole.glob("run/checkpoints/*/*.safetensors"))]
    print(f"The weights take {sizes[1]:.2f} GB, and the optimizer's state {sizes[0]:.2f} GB.", flush=True)
    shutil.rmtree(whole / "run/checkpoints")

    capped = Programs(wrapper=["prlimit", f"--data={CAP_BYTES}"])
    with capped.start(refused, 1, "wide_and_deep", *flags) as (alone,):
        print(f"Unsharded under the cap: {alone.communicate(timeout=DEADLINE_SECONDS)[1].strip()}")
    flags += ["--shard-tables", "--checkpoint-every", 2 * STEPS // 3]
    with capped.start(sharded, 4, "wide_and_deep", *flags) as children:
        deadline = time.monotonic() + DEADLINE_SECONDS
        steps = sharded / "run/steps.jsonl"
        while not steps.exists() or len(steps.read_text().splitlines()) <= 2 * STEPS // 3:
            if children[0].poll() is not None or time.monotonic() > deadline:
                children[0].kill()
                sys.exit(f"error: the sharded run has not passed its checkpoint: {children[0].communicate()[1]}")
            time.sleep(0.02)
        peak = max(peak_megabytes(child.pid) for child in children)
    print(f"Four processes were killed after their checkpoint. The largest had a peak of {peak:,.0f} MB.", flush=True)
    capped.train(sharded, 5, *flags, program="wide_and_deep")
    for name in ["model.safetensors", "steps.jsonl"]:
        if not filecmp.cmp(whole / "run" / name, sharded / "run" / name, shallow=False):
            sys.exit(f"error: the resumed run has another {name}")
    print("Five resumed it, and ended with the bytes of one process that had no cap.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speed-only", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        clicks = Path(name) / "clicks.parquet"
        write_clicks(clicks, 64 * BATCH)
        if args.rounds > 0:
            speed(clicks, args.rounds)
        if not args.speed_only:
            under_a_cap(Path(name), clicks)


if __name__ == "__main__":
    main()
