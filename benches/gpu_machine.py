"""Runs programs that were built elsewhere on this Python's libtorch, and on the GPUs that it finds."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from programs import Programs


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--programs", type=Path, default=Programs().directory, help="the directory of the built programs"
    )
    parser.add_argument("--gpus", type=int, help="by default all")
    parser.add_argument("--libraries", type=Path, help="a directory that comes before the wheel's")
    return parser


def programs_and_gpus(args: argparse.Namespace) -> tuple[Programs, int]:
    """Also hides the other GPUs from the processes that this one starts."""
    wheel = importlib.util.find_spec("torch") or sys.exit("error: this Python has no torch; install torch==2.11.0")
    folders = [args.libraries, Path(str(wheel.origin)).with_name("lib")]
    gpus = args.gpus
    if not gpus:
        import torch

        gpus = torch.cuda.device_count() or sys.exit("error: PyTorch finds no GPU; check nvidia-smi")
        print(f"{gpus} × {torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:gpus])
    variables = {"LD_LIBRARY_PATH": ":".join(str(one.resolve()) for one in folders if one)}
    return Programs(args.programs.resolve(), variables), gpus
