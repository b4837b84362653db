"""Writes a folder for nn::Exported: python export_module.py FOLDER. Copy `export` to use it on a module of your own."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim


def export(module: nn.Module, inputs: tuple[torch.Tensor, ...], folder: Path, dynamic: tuple[int, ...] = (0,)) -> None:
    """`dynamic` has the dimensions that vary: the rows, and any length. They must be above 1 in the `inputs`."""
    folder.mkdir(parents=True, exist_ok=True)
    shapes = [dict.fromkeys(dynamic, Dim.DYNAMIC) for _ in inputs]
    for name, training in [("train", True), ("eval", False)]:
        program = torch.export.export(module.float().train(training), inputs, dynamic_shapes=shapes)
        torch.export.save(program, folder / f"{name}.pt2")


if __name__ == "__main__":
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(16 * 12 * 12, 10),
    )
    export(network, (torch.rand(2, 1, 28, 28),), Path(sys.argv[1]))
