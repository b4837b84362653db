"""Wide & Deep at Outbrain's shape in PyTorch: sparse embedding gradients, generated Zipf ids held in memory.

Adagrad stands in for FTRL, which PyTorch lacks and which equals it at the default settings.
"""

import argparse
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common

# (buckets, embedding width, ids per row)
HASHED = [(300000, 128, 1), (250000, 128, 1), (100000, 128, 1), (2000, 64, 1), (300, 64, 1)]
HASHED += [(10000, 64, 6), (4000, 64, 1), (2500, 64, 1), (1000, 64, 1), (350, 64, 3), (100, 64, 3)] * 2
DENSE = 48  # 32 numbers and 16 one-hot slots


class WideAndDeep(nn.Module):
    def __init__(self, hidden: list[int]) -> None:
        super().__init__()
        self.wide = nn.ModuleList(nn.EmbeddingBag(n, 1, mode="sum", sparse=True) for n, _, _ in HASHED)
        self.wide_dense = nn.Linear(DENSE, 1)
        self.tables = nn.ModuleList(nn.EmbeddingBag(n, d, mode="mean", sparse=True) for n, d, _ in HASHED)
        widths = [DENSE + sum(d for _, d, _ in HASHED), *hidden]
        layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU(inplace=True))]
        self.deep = nn.Sequential(*layers, nn.Linear(widths[-1], 1))

    def forward(self, ids: list[Tensor], dense: Tensor) -> Tensor:
        wide = sum(table(i) for table, i in zip(self.wide, ids, strict=True)) + self.wide_dense(dense)
        vectors = (table(i) for table, i in zip(self.tables, ids, strict=True))
        logits: Tensor = wide + self.deep(torch.cat([dense, *vectors], 1))
        return logits


def make_step(args: argparse.Namespace) -> Callable[[], None]:
    rows, rng = args.batch_size // args.processes, np.random.default_rng(torch.initial_seed())
    if args.matmuls_only:
        widths = [DENSE + sum(d for _, d, _ in HASHED), *args.hidden, 1]
        return common.matmul_step([(rows, a, b, True, True) for a, b in pairwise(widths)])
    batches = [
        (
            [torch.from_numpy(rng.zipf(1.1, (rows, k)) % n).to(args.device) for n, _, k in HASHED],
            torch.rand(rows, DENSE, device=args.device),
            torch.rand(rows, 1, device=args.device).round(),
        )
        for _ in range(16)
    ]
    model = common.distribute(WideAndDeep(args.hidden), args)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.05, initial_accumulator_value=0.1)

    def step() -> None:
        ids, dense, clicked = batches[rng.integers(len(batches))]
        optimizer.zero_grad()
        with common.autocast(args):
            loss = F.binary_cross_entropy_with_logits(model(ids, dense), clicked)
        loss.backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    parser = common.arguments(__doc__, batch_size=4096, steps=12)
    parser.add_argument("--hidden", type=int, nargs="+", default=[1024] * 5)
    common.measure(make_step, parser.parse_args())
