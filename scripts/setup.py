"""Installs PyTorch once for this user, and links it into the checkout as .libtorch and .venv.

EPOCHFLOW_CACHE        where it goes; the default is ~/.cache/epochflow
EPOCHFLOW_TORCH_INDEX  the index for the torch wheel, such as https://download.pytorch.org/whl/cpu
"""

from __future__ import annotations

import argparse
import fcntl
import os
import subprocess
import sys
import venv
from pathlib import Path

TORCH_VERSION = "2.11.0"
TOOLS = {
    "test": [
        "numpy",
        "pyarrow",
        "safetensors",
        "tensorboard",
        "moto",
        "py-partiql-parser",
        "pyyaml",
        "flask",
        "flask-cors",
        "transformers==5.27.1",
        "pillow",
        # Any other torchvision would bring another torch.
        "torchvision==0.26.0",
    ],
    "models": ["timm", "pandas"],
    "bench": ["datasets"],
    "lint": ["ruff==0.17.8", "mypy==2.5.0"],
}
CHECKOUT = Path(__file__).resolve().parent.parent
LOCATE = "import importlib.metadata as m, sys; d = m.distribution(sys.argv[1]); print(d.version, d.locate_file(''))"


def installed(python: Path, package: str) -> tuple[str, Path] | None:
    """Returns the version of a package that `python` can import, and the directory that holds it."""
    found = subprocess.run([python, "-c", LOCATE, package], check=False, capture_output=True, text=True, cwd="/")
    if found.returncode != 0:
        return None
    version, directory = found.stdout.rstrip("\n").split(" ", 1)
    return version, Path(directory)


def matching_torch(python: Path) -> Path | None:
    version, directory = installed(python, "torch") or ("", Path())
    complete = (directory / "torch/include/ATen").is_dir() and (directory / "torch/lib").is_dir()
    return directory / "torch" if version.split("+")[0] == TORCH_VERSION and complete else None


def install(python: Path, arguments: list[str]) -> None:
    # Debian's Python comes without ensurepip, but may have a pip of its own.
    if not installed(python, "pip"):
        subprocess.run([python, "-m", "ensurepip"], check=False, capture_output=True)
    if installed(python, "pip"):
        pip = [str(python), "-m", "pip"]
    elif installed(Path(sys.executable), "pip"):
        pip = [sys.executable, "-m", "pip", "--python", str(python)]
    else:
        sys.exit("error: this Python has no pip; install it (python3-venv on Debian and Ubuntu) and run make again")
    if subprocess.call([*pip, "install", *arguments]) != 0:
        sys.exit(f"error: pip could not install {' '.join(arguments)}; see its message above")


def provide_torch(environment: Path) -> Path:
    python = environment / "bin/python"
    if not python.exists():
        venv.create(environment, symlinks=True, clear=True)
    if torch := matching_torch(python):
        return torch
    if torch := matching_torch(Path(sys.executable)):
        print(f"using the PyTorch in {torch}")
        (next(environment.glob("lib/python*/site-packages")) / "torch.pth").write_text(f"{torch.parent}\n")
        return torch
    print(f"installing PyTorch {TORCH_VERSION} into {environment}, once", flush=True)
    index = os.environ.get("EPOCHFLOW_TORCH_INDEX")
    install(python, [f"torch=={TORCH_VERSION}", *(["--index-url", index] if index else [])])
    return matching_torch(python) or sys.exit(f"error: no libtorch came with it; remove {environment} and try again")


def provide_petastorm(environment: Path, torch: Path) -> None:
    """Petastorm needs an old pyarrow and numpy, so it has an environment of its own that borrows PyTorch."""
    python = environment / "bin/python"
    if not python.exists():
        venv.create(environment, symlinks=True, clear=True)
    if not installed(python, "petastorm"):
        install(python, ["petastorm", "pyarrow==14.*", "numpy<2", "pandas<2.3", "setuptools<80"])
    (next(environment.glob("lib/python*/site-packages")) / "torch.pth").write_text(f"{torch.parent}\n")


def link(name: str, target: Path) -> None:
    path = CHECKOUT / name
    if path.is_symlink():
        if path.readlink() == target:
            return
        path.unlink()
    elif path.exists():
        sys.exit(f"error: {path} is in the way; move it and run make again")
    path.symlink_to(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", nargs="+", default=[], choices=TOOLS, help="Python packages to add")
    parser.add_argument("--petastorm", action="store_true", help="also make .venv-petastorm, for the benchmark")
    args = parser.parse_args()
    tools = [package for group in args.tools for package in TOOLS[group]]

    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("EPOCHFLOW_CACHE") or caches / "epochflow").resolve()
    cache.mkdir(parents=True, exist_ok=True)
    environment = cache / f"torch-{TORCH_VERSION}"
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch = provide_torch(environment)
        link(".libtorch", torch)
        link(".venv", environment)
        python = environment / "bin/python"
        if missing := [package for package in tools if not installed(python, package.split("==")[0])]:
            install(python, missing)
        if args.petastorm:
            provide_petastorm(cache / "petastorm", torch)
            link(".venv-petastorm", cache / "petastorm")


if __name__ == "__main__":
    main()
