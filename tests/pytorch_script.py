"""Exports small modules, or trains one and prints its distance from ours: python pytorch_script.py TASK FOLDER."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn


class Assigns(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(12, 8)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, rows):
        self.calls = self.calls + 1
        return self.layer(rows)


task, folder = sys.argv[1], Path(sys.argv[2])
torch.manual_seed(0)
body = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8))
body[4].weight = body[3].weight
body[3].bias.requires_grad_(False)
if task == "export":
    torch.jit.script(body).save(folder / "body.pt")
    torch.jit.script(Assigns()).save(folder / "assigns.pt")
    print("null")
    sys.exit()

model = nn.ModuleDict({"body": body, "head": nn.Linear(8, 1)})
start = load_file(folder / "start")
assert all(torch.equal(start[f"body.{name}"], tensor) for name, tensor in body.state_dict().items())
model.load_state_dict(start, strict=True)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for values in torch.arange(60.0).view(3, 20, 1):
    optimizer.zero_grad()
    nn.functional.mse_loss(model.head(body((values * torch.arange(1, 13)).sin())), values.cos()).backward()
    optimizer.step()
ours = load_file(folder / "end")
print(max((ours[name] - tensor).abs().max().item() for name, tensor in model.state_dict().items()))
