"""gloo's allreduce of one tensor, or with --train a whole step of a model that costs next to nothing."""

import argparse
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import common


class First(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, _: Tensor) -> Tensor:
        return self.weight[0]


def make_step(args: argparse.Namespace) -> Callable[[], object]:
    tensor = torch.zeros(args.bytes // 4)
    if not args.train:
        return lambda: dist.all_reduce(tensor.zero_() if args.write else tensor)
    model = common.distribute(First(len(tensor)), args)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> None:
        optimizer.zero_grad()
        model(tensor).backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    parser = common.arguments(__doc__, batch_size=1, steps=1000)
    parser.add_argument("--bytes", type=int, required=True)
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--write", action="store_true", help="write the tensor first, as a backward pass does")
    common.measure(make_step, parser.parse_args())
