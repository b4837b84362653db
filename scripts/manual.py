"""Runs the shell commands of the README and of docs/, a page at a time, and checks the pages' links.

They run in a scratch directory that links to the checkout, with the files that they name, and with a home of its own.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "benches"))

from clusters import CHECKOUT, check
from workloads import write_clicks

PAGE_SECONDS = 1800
# A line that starts so is left out, for this reason.
ELSEWHERE = {
    "make test": "it is the test suite",
    "make lint": "CI runs it",
    "cd ../my-model": "`make test-adoption` builds and runs such a crate",
    "EPOCHFLOW_TORCH_INDEX=": "it fetches another wheel",
    "torchrun ": "it needs two hosts; `make test-cluster` runs it on one",
    "mpirun ": "it needs two hosts; `make test-cluster` runs it on one",
    "srun ": "it needs Slurm",
    "target/release/autoencoder --device cuda": "it needs a GPU",
    "python scripts/gpu.py": "it needs a GPU",
    "python benches/gpu_speed.py": "it needs a GPU",
}
# Outbrain's 120 epochs would each save 700 MB, and MiniLM's epochs take minutes.
SHORTENED = {
    "--out runs/outbrain": "--out runs/outbrain --epochs 1",
    "--epochs 2 --lr 3e-4": "--steps 3 --eval-batches 2",
    "--epochs 1 --lr 3e-4": "--epochs 1 --eval-batches 2",
    "-w 2 --max-steps 100": "-w 2 --max-steps 2",
    "finetune $job --resume": "finetune $job --resume --max-steps 4",
}
# make and cargo work on the checkout, so that they build nothing twice.
PRELUDE = """
set -euo pipefail
checkout={checkout} home=$HOME HOME=$PWD/..
make() {{ HOME=$home command make -C "$checkout" "${{@/=~/=$HOME}}"; }}
cargo() {{ HOME=$home LIBTORCH=$checkout/.libtorch command cargo "$1" --manifest-path "$checkout/Cargo.toml" "${{@:2}}"; }}
"""
# A bare `wait` succeeds whatever the jobs did.
WAIT = '[ -z "${!:-}" ] || wait $!'


def furnish(scratch: Path, data: Path) -> None:
    links = {name: CHECKOUT / name for name in ["target", "pipelines", ".venv"]}
    links |= {name: data / "adult" / name for name in ["adult.data", "adult.test"]}
    links |= {"river.csv": data / "river/river.csv", "distances.npz": data / "river/dist_matrix_real_4seg.npz"}
    links |= {name: data / name for name in ["banking77", "shakespeare"]} | {"examples": CHECKOUT / "examples"}
    for name, target in links.items():
        check(target.exists(), f"{target} exists")
        (scratch / name).symlink_to(target)
    (scratch / "hosts").write_text("localhost slots=2\n")
    for part in ["train", "eval"]:
        (scratch / "outbrain" / part).mkdir(parents=True)
        write_clicks(scratch / "outbrain" / part / "part-0.parquet", 500)
    subprocess.run([sys.executable, CHECKOUT / "tests/rivers.py", scratch.parent], check=True, capture_output=True)
    (scratch.parent / "prepped.npz").rename(scratch / "prepped.npz")


def commands(page: Path) -> list[str]:
    text = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
    for whole, short in SHORTENED.items():
        text = text.replace(whole, short)
    lines = text.splitlines()
    reasons = {line: reason for line in lines for start, reason in ELSEWHERE.items() if line.startswith(start)}
    for line, reason in reasons.items():
        print(f"  not run, since {reason}: {line}")
    return [line for line in lines if line not in reasons]


def check_links(page: Path) -> None:
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        check(target.exists(), f"{name}, which {page.name} links to, exists")
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        check(anchor in anchors, f"{target.name} has the heading {anchor}, which {page.name} links to")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the real data sets; see docs/contributing.md")
    parser.add_argument("pages", type=Path, nargs="*", help="by default all")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        scratch = Path(home) / "checkout"
        scratch.mkdir()
        furnish(scratch, args.data.resolve())
        for page in args.pages or [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]:
            print(page.name, flush=True)
            check_links(page)
            script = PRELUDE.format(checkout=shlex.quote(str(CHECKOUT))) + "\n".join([*commands(page), WAIT])
            done = subprocess.run(
                ["bash", "-c", script], cwd=scratch, check=False, capture_output=True, text=True, timeout=PAGE_SECONDS
            )
            check(done.returncode == 0, f"its commands succeed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    print("All commands passed.")


if __name__ == "__main__":
    main()
