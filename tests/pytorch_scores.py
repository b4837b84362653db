"""Scores a run's model in PyTorch, and checks the run's predictions: python pytorch_scores.py RUN DATA."""

import json
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
from labelled_images import load
from safetensors.torch import load_file

import autoencoder

run, data = map(Path, sys.argv[1:])
images, labels = load(data, "t10k")
model = autoencoder.Autoencoder().eval().requires_grad_(False)
model.load_state_dict(load_file(run / "model.safetensors"), strict=True)
_, logits = model(images.float() / 255)

predictions = pq.read_table(run / "predictions").to_pydict()
assert predictions["sample_id"] == list(range(len(labels)))
assert predictions["label"] == labels.tolist()
assert predictions["class"] == logits.argmax(1).tolist()
torch.testing.assert_close(torch.tensor(predictions["probabilities"]), logits.softmax(1), atol=1e-5, rtol=0)

accuracy = (logits.argmax(1) == labels).sum().item() / len(labels)
print(json.dumps({"accuracy": accuracy, "loss": autoencoder.loss(model, images, labels).item()}))
