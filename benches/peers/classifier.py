"""The convolutional `classifier` in PyTorch, with MNIST already in memory and each batch shifted at once."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import autoencoder
import common


def make_step(args: argparse.Namespace) -> Callable[[], None]:
    rows = args.batch_size // args.processes
    images, labels = autoencoder.mnist(Path(args.mnist))
    shifted = F.pad(images.view(-1, 28, 28), (2, 2, 2, 2)).unfold(1, 28, 1).unfold(2, 28, 1)
    convolutions = [nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()]
    layers = nn.Sequential(
        *convolutions, nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)
    )
    model = common.distribute(common.with_channels_last(layers, args), args)
    optimizer = torch.optim.SGD(
        model.parameters(), 0.01, momentum=0.9, nesterov=True, fused=None if args.stock else True
    )

    def step() -> None:
        picked = torch.randint(len(images), (rows,))
        down, right = torch.randint(5, (2, rows))
        optimizer.zero_grad()
        F.cross_entropy(model(shifted[picked, down, right].unsqueeze(1) / 255), labels[picked]).backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    parser = common.arguments(__doc__, batch_size=128, steps=300)
    parser.add_argument("--mnist", required=True, help="the directory of MNIST's gzipped IDX files")
    common.measure(make_step, parser.parse_args())
