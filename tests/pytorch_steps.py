"""Repeats a run's steps in PyTorch: python pytorch_steps.py INITIAL_MODEL RUN DATA.

Prints PyTorch's losses, and how far each tensor of the run's model is from PyTorch's.
"""

import json
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
from images import load
from safetensors.torch import load_file

import autoencoder

start, run, data = map(Path, sys.argv[1:])
images, labels = load(data, "train")

model = autoencoder.Autoencoder(dropout=0)
model.load_state_dict(load_file(start), strict=True)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
samples = pq.read_table(run / "samples").to_pylist()
losses = []
for step in sorted({sample["step"] for sample in samples}):
    picked = torch.tensor([sample["sample_id"] for sample in samples if sample["step"] == step])
    # Keras adds epsilon before the bias correction.
    optimizer.param_groups[0]["eps"] = 1e-7 / (1 - 0.999 ** (step + 1)) ** 0.5
    optimizer.zero_grad()
    loss = autoencoder.loss(model, images[picked], labels[picked])
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

ours = load_file(run / "model.safetensors")
distances = {name: (ours[name] - tensor).abs().float().mean().item() for name, tensor in model.state_dict().items()}
print(json.dumps({"losses": losses, "distances": distances}))
