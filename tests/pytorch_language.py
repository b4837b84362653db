"""What PyTorch says, as JSON: python pytorch_language.py TASK FOLDER. Each task is a function here."""

import json
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.optim.swa_utils import get_ema_multi_avg_fn

import gpt

SHAPES = {"tall": (300, 260), "wide": (7, 33), "zero": (5, 5)}
STEPS = 4


def layers(folder):
    """Saves inputs, and what each layer makes of them."""
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

    q, k, v = torch.randn(3, 4, 6, 8), torch.randn(3, 2, 6, 8), torch.randn(3, 2, 6, 8)
    padding = torch.arange(6) < torch.tensor([[6], [2], [4]])
    documents = torch.tensor([[0, 0, 0, 1, 1, 2], [0, 1, 1, 1, -1, -1], [0] * 6])
    positions = torch.randint(500, (3, 6))
    earlier = torch.ones(6, 6, dtype=torch.bool).tril()

    def attend(mask):
        return F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)

    rotary = LlamaRotaryEmbedding(LlamaConfig(hidden_size=32, num_attention_heads=4))
    tensors = {
        "attention": attend(None),
        "causal": attend(earlier),
        "padded": attend(padding[:, None, None]),
        "within": attend((documents[:, None, None] == documents[:, None, :, None]) & earlier),
        "layer_norm": torch.nn.LayerNorm(8)(q),
        "rms_norm": torch.nn.RMSNorm(8)(q * 1e-3),
        "rotary": apply_rotary_pos_emb(q, k, *rotary(q, positions))[0],
    }
    inputs = {"q": q, "k": k, "v": v, "padding": padding, "documents": documents, "positions": positions}
    save_file({name: one.detach().contiguous() for name, one in (tensors | inputs).items()}, folder / "layers")


class Lamb(torch.optim.Optimizer):
    """Algorithm 2 of You et al., 2020."""

    def step(self):
        for x in self.param_groups[0]["params"]:
            m, v, t = self.state[x].get("all", (0, 0, 0))
            m, v, t = 0.9 * m + 0.1 * x.grad, 0.999 * v + 0.001 * x.grad**2, t + 1
            self.state[x]["all"] = m, v, t
            step = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + 0.1 * x
            x -= 0.02 * (x.norm() / step.norm() if x.norm() > 0 else 1) * step


def optimizers(folder):
    """Saves initial weights and each step's gradients, and the weights and their average after those steps."""
    start = {name: torch.randn(shape) * (name != "zero") for name, shape in SHAPES.items()}
    gradients = {name: torch.randn(STEPS, *shape) for name, shape in SHAPES.items()}
    saved = {f"start.{name}": one for name, one in start.items()}
    saved |= {f"gradients.{name}": one for name, one in gradients.items()}
    adjusted = {"momentum": 0.8, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
    for title, make in {
        "muon": lambda weights: torch.optim.Muon(weights, 0.02),
        "muon in f32": lambda weights: torch.optim.Muon(weights, 0.02),
        "adjusted in f32": lambda weights: torch.optim.Muon(weights, 0.02, **adjusted),
        "lamb": lambda weights: Lamb(weights, {}),
        "adam": lambda weights: torch.optim.Adam(weights, 0.02),
    }.items():
        if "f32" in title:
            torch.Tensor.bfloat16 = torch.Tensor.clone
        weights = [one.clone() for one in start.values()]
        optimizer = make(weights)
        averages = None
        for step in range(STEPS):
            for weight, gradient in zip(weights, gradients.values(), strict=True):
                weight.grad = gradient[step].clone()
            optimizer.step()
            averages = averages or [one.clone() for one in weights]
            get_ema_multi_avg_fn(0.7)(averages, weights, step)
        for name, weight, average in zip(SHAPES, weights, averages, strict=True):
            saved |= {f"{title}.{name}": weight, f"{title}.ema.{name}": average}
    save_file(saved, folder / "optimizers")


def first_losses(folder):
    """Repeats the steps of `run` from the weights of `start`, and scores the result on val.txt."""
    model = gpt.Gpt(256, layers=4, heads=4, width=128, context=64, dropout=0)
    model.load_state_dict(load_file(folder / "start/model.safetensors"), strict=True)
    groups = [
        {"params": [one for one in model.parameters() if (one.dim() == 2) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    train, held_out = (torch.tensor([0, *(folder / name).read_bytes(), 0]) for name in ["train.txt", "val.txt"])
    samples = pq.read_table(folder / "run/samples").to_pylist()

    def summed(stream, starts):
        sequences = [stream[None, start : start + 65] for start in starts]
        counts = [one.shape[1] - 1 for one in sequences]
        return sum(model(one) * count for one, count in zip(sequences, counts, strict=True)) / sum(counts)

    losses = []
    for step in map(json.loads, (folder / "run/steps.jsonl").read_text().splitlines()):
        optimizer.zero_grad()
        loss = summed(train, [one["token_starts"][0] for one in samples if one["step"] == step["step"]])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = step["lr"]
        optimizer.step()
        losses.append(loss.item())
    model.load_state_dict(load_file(folder / "run/model.safetensors"), strict=True)
    with torch.no_grad():
        return {"losses": losses, "held_out": summed(held_out, range(0, len(held_out) - 1, 64)).item()}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
