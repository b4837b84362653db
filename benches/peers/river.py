"""The recurrent graph network in PyTorch on generated windows of 365 days. One row is one whole window."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import common


class Rgcn(nn.Module):
    def __init__(self, inputs: int, hidden: int, adjacency: Tensor) -> None:
        super().__init__()
        self.adjacency = adjacency
        self.from_input, self.from_state = nn.Linear(inputs, 4 * hidden), nn.Linear(hidden, 4 * hidden, bias=False)
        self.message, self.output = nn.Linear(hidden, hidden), nn.Linear(hidden, 1)

    def forward(self, windows: Tensor) -> Tensor:  # [window, segment, day, input]
        h = c = windows.new_zeros(*windows.shape[:2], self.message.in_features)
        states = []
        for day in self.from_input(windows).unbind(2):
            i, f, g, o = (day + self.from_state(h)).chunk(4, -1)
            c = f.sigmoid() * (c + self.adjacency @ self.message(h).tanh()) + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            states.append(h)
        predicted: Tensor = self.output(torch.stack(states, 2))
        return predicted


def make_step(args: argparse.Namespace) -> Callable[[], None]:
    shape = (args.batch_size // args.processes, args.segments, 365)
    if args.matmuls_only:  # a day's gates and messages as one product, and the graph's
        gates, graph = (shape[0] * shape[1], 28, 100, True, True), (shape[0] * 20, shape[1], shape[1], False, True)
        return common.matmul_step([gates, graph], repeats=365)
    x, y, chance = (t.to(args.device) for t in (torch.randn(*shape, 8), torch.randn(*shape, 1), torch.rand(*shape, 1)))
    observed = chance < 0.1
    model = common.distribute(
        Rgcn(8, 20, torch.rand(args.segments, args.segments, device=args.device).softmax(1)), args
    )
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=None if args.stock else True)

    def step() -> None:
        optimizer.zero_grad()
        (model(x) - y)[observed].square().mean().sqrt().backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    parser = common.arguments(__doc__, batch_size=2, steps=12)
    parser.add_argument("--segments", type=int, default=456)
    common.measure(make_step, parser.parse_args())
