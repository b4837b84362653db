"""Writes the TorchScript file that fine_tune.rs starts from: python export_backbone.py FILE.

The network is pretrained for a moment, to tell how an image was turned. Any of your own will do as well.
"""

import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
from torch import nn


def backbone() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 12 * 12, 64),
        nn.ReLU(),
    )


def pretrain(network: nn.Module) -> None:
    table = pq.read_table(Path(__file__).parent.parent / "pipelines/data/fashion-mnist.parquet")
    images = torch.tensor(table["image"].combine_chunks().values.to_numpy()).view(-1, 1, 28, 28) / 255
    whole = nn.Sequential(network, nn.Linear(64, 4))
    optimizer = torch.optim.Adam(whole.parameters())
    for batch in images.split(100):
        turned = torch.cat([batch.rot90(turns, (2, 3)) for turns in range(4)])
        optimizer.zero_grad()
        nn.functional.cross_entropy(whole(turned), torch.arange(4).repeat_interleave(len(batch))).backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    exported = backbone()
    pretrain(exported)
    torch.jit.script(exported).save(sys.argv[1])
