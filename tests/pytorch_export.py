"""Exports small modules, sound and unsound, into a folder: python pytorch_export.py FOLDER.

fixtures/exported.pt2 is the mixed.pt2 of this script.
"""

import json
import sys
import zipfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from export_module import export


class Mixed(nn.Module):
    """It has most of what a graph can hold, and works in training mode with no randomness."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.second = nn.Linear(4, 4, bias=False)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.strided = nn.Parameter(torch.randn(6, 4)[1:5].t())
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.register_buffer("offsets", torch.arange(4.0).expand(1, -1), persistent=False)

    def forward(self, batch, repeats, *, scale=2.0):
        x = self.first(batch["x"]) + self.offsets + torch.tensor([1.0, -1.0, 0.5, 0.0])
        self.calls = self.calls + 1
        with torch.no_grad():
            largest, where = x.max(1, keepdim=True)
        with torch.autocast("cpu", enabled=False):
            x = self.second(x - largest) @ self.strided
        left, right = x.chunk(2, 1)
        x = torch.cat([right, left], 1) * (x.shape[0] // 2 + repeats) ** -0.5 * scale
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        scores = x.masked_fill(~batch["keep"], float("-inf")).softmax(1)
        return {"scores": scores, "more": (None, x[torch.arange(x.shape[0]), where[:, 0]], x.shape[0])}


class Branches(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[0] % 3 == 0 else 1)


class Activations(nn.Module):
    """Its first two layers can be joined with their activations, and the other two cannot."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        x = self.layers[0](x).relu_()
        x = nn.functional.gelu(self.layers[1](x))
        x = nn.functional.gelu(self.layers[2](x), approximate="tanh")
        read_twice = self.layers[3](x)
        return read_twice.relu() + read_twice


class Counts(nn.Linear):
    def __init__(self):
        super().__init__(12, 8)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        return super().forward(x) + self.calls.add_(1)


def save(module, name, dynamic=True):
    shapes = [{0: Dim.AUTO}] if dynamic else None
    example = torch.randn(3, 12, dtype=next(module.parameters()).dtype)
    torch.export.save(torch.export.export(module, (example,), dynamic_shapes=shapes), folder / name)


def edit(source, target, change):
    with zipfile.ZipFile(folder / source) as old, zipfile.ZipFile(folder / target, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, change(content.decode()) if name.endswith(".json") else content)


def without_metadata(text):
    """The nodes' metadata has the paths of the machine that exported them."""
    return json.dumps(json.loads(text, object_hook=lambda one: one | {"metadata": {}} if "target" in one else one))


def mixed_inputs(rows):
    return {"x": torch.randn(rows, 4), "keep": torch.rand(rows, 4) > torch.tensor([0, 0.5, 0.5, 0.5])}


folder = Path(sys.argv[1])
torch.manual_seed(0)
mixed = Mixed()
rows = {0: Dim.DYNAMIC}
shapes = {"batch": {"x": rows, "keep": rows}, "repeats": Dim.DYNAMIC, "scale": None}
program = torch.export.export(mixed, (mixed_inputs(3), 5), {"scale": 2.0}, dynamic_shapes=shapes)
torch.export.save(program, folder / "whole.pt2")
edit("whole.pt2", "mixed.pt2", without_metadata)
torch.export.save(program.run_decompositions(), folder / "decomposed.pt2")
inputs = mixed_inputs(6)
outputs = mixed(inputs, 7)
loss = outputs["scores"].square().sum() + outputs["more"][1].sum() * outputs["more"][2]
loss.backward()
expected = {"loss": loss.detach(), "second.weight": mixed.first.weight.grad, "strided": mixed.strided.grad.contiguous()}
save_file(inputs | expected, folder / "mixed")

activations = Activations()
x = torch.randn(6, 4) * 4
torch.export.save(torch.export.export(activations, (x,), dynamic_shapes=[rows]), folder / "activations.pt2")
activations(x).square().sum().backward()
save_file({"x": x} | {name: one.grad for name, one in activations.named_parameters()}, folder / "activations")

body = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 8))
export(body, (torch.randn(3, 12),), folder / "body")
body[3].p = 0.0
export(body, (torch.randn(3, 12),), folder / "steady")
torch.jit.script(body).save(folder / "steady.pt")
body[3].p = 0.3
for mode in ["train", "eval"]:
    torch.jit.trace(body.train(mode == "train"), torch.randn(3, 12), check_trace=False).save(folder / f"{mode}.pt")
torch.save(body.state_dict(), folder / "pickle.pt")
save(nn.Linear(12, 8), "static.pt2", dynamic=False)
save(nn.Linear(12, 8).double(), "double.pt2")
save(Branches(12, 8), "branches.pt2")
save(Counts(), "counts.pt2")
for name, old, new in [
    ("unknown", "aten.tanh.default", "torchvision.nms.default"),
    ("files", "aten.tanh.default", "aten.from_file.default"),
    ("future", '"major": 8', '"major": 9'),
    ("pickled", '"use_pickle": false', '"use_pickle": true'),
    ("beyond", '"storage_offset": {"as_int": 0}', '"storage_offset": {"as_int": 9}'),
]:
    edit("body/train.pt2", f"{name}.pt2", lambda text, old=old, new=new: text.replace(old, new))
print("null")
