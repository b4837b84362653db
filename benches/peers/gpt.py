"""A GPT in PyTorch, with generated tokens already in memory. A row is one sequence."""

import argparse
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.ln_1 = nn.LayerNorm(width)
        self.ln_2 = nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)})

    def forward(self, x: Tensor) -> Tensor:
        rows, length, width = x.shape
        p = self.dropout if self.training else 0.0
        parts = self.attn["c_attn"](self.ln_1(x)).split(width, 2)
        q, k, v = (part.view(rows, length, self.heads, -1).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        x = x + F.dropout(self.attn["c_proj"](mixed.transpose(1, 2).reshape(rows, length, width)), p)
        return x + F.dropout(self.mlp["c_proj"](F.gelu(self.mlp["c_fc"](self.ln_2(x)))), p)


class Body(nn.Module):
    def __init__(self, vocabulary: int, layers: int, heads: int, width: int, context: int, dropout: float) -> None:
        super().__init__()
        self.wte = nn.Embedding(vocabulary, width)
        self.wpe = nn.Embedding(context, width)
        self.h = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.ln_f = nn.LayerNorm(width)


class Gpt(nn.Module):
    """It has the names that `gpt` saves. The output layer is the embedding."""

    def __init__(self, vocabulary: int, layers: int, heads: int, width: int, context: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.transformer = Body(vocabulary, layers, heads, width, context, dropout)
        for name, tensor in self.named_parameters():
            if tensor.dim() == 2:
                nn.init.normal_(tensor, std=0.02 / math.sqrt(2 * layers) if "c_proj" in name else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(tensor)

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the mean loss of predicting each token from those before it."""
        body = self.transformer
        inputs = tokens[:, :-1]
        x = F.dropout(body.wte(inputs) + body.wpe.weight[: inputs.shape[1]], self.dropout, self.training)
        for block in body.h:
            x = block(x)
        return F.cross_entropy(F.linear(body.ln_f(x), body.wte.weight).flatten(0, 1), tokens[:, 1:].flatten())


def make_step(args: argparse.Namespace) -> Callable[[], None]:
    rows = args.batch_size // args.processes
    plain = Gpt(args.vocabulary, args.layers, args.heads, args.width, args.context, args.dropout)
    if args.matmuls_only:
        weights = [one.weight for one in plain.modules() if isinstance(one, nn.Linear)] + [plain.transformer.wte.weight]
        return common.matmul_step([(rows * args.context, one.shape[1], one.shape[0], True, True) for one in weights])
    model = common.distribute(plain, args)
    groups = [
        {"params": [one for one in plain.parameters() if (one.dim() == 2) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, betas=(0.9, 0.99), fused=None if args.stock else True)
    data = torch.randint(args.vocabulary, (4096, args.context + 1), device=args.device)

    def step() -> None:
        optimizer.zero_grad()
        with common.autocast(args):
            loss = model(data[torch.randint(len(data), (rows,))])
        loss.backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 1.0, foreach=True)
        optimizer.step()

    return step


if __name__ == "__main__":
    parser = common.arguments(__doc__, batch_size=16, steps=40)
    shape = {"vocabulary": 4096, "layers": 4, "heads": 4, "width": 128, "context": 128, "dropout": 0.1}
    for name, default in shape.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    common.measure(make_step, parser.parse_args())
