"""Repeats a run's steps in PyTorch: python pytorch_steps.py INITIAL_MODEL RUN DATA [bf16|f16].

Prints PyTorch's losses, and how far each tensor of the run's model is from PyTorch's.
"""

import json
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
from labelled_images import load
from safetensors.torch import load_file

import autoencoder

start, run, data = map(Path, sys.argv[1:4])
narrow = {"bf16": torch.bfloat16, "f16": torch.float16}[sys.argv[4]] if sys.argv[4:] else None
images, labels = load(data, "train")

model = autoencoder.Autoencoder(dropout=0)
model.load_state_dict(load_file(start), strict=True)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
samples = pq.read_table(run / "samples").to_pylist()
logged = [json.loads(line) for line in (run / "steps.jsonl").read_text().splitlines()]
if narrow:  # epochflow's BatchNorm gives f32
    model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
losses = []
for step in sorted({sample["step"] for sample in samples}):
    picked = torch.tensor([sample["sample_id"] for sample in samples if sample["step"] == step])
    # Keras adds epsilon before the bias correction.
    optimizer.param_groups[0]["eps"] = 1e-7 / (1 - 0.999 ** (step + 1)) ** 0.5
    optimizer.zero_grad()
    with torch.autocast("cpu", narrow, enabled=narrow is not None):
        loss = autoencoder.loss(model, images[picked], labels[picked])
    scale = logged[step].get("loss_scale", 1)
    (loss * scale).backward()
    for parameter in model.parameters():
        parameter.grad /= scale
    optimizer.step()
    losses.append(loss.item())

ours = load_file(run / "model.safetensors")
distances = {name: (ours[name] - tensor).abs().float().mean().item() for name, tensor in model.state_dict().items()}
print(json.dumps({"losses": losses, "distances": distances, "types": sorted({str(t.dtype) for t in ours.values()})}))
