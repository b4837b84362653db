"""Saves a fresh autoencoder's state_dict, and prints its loss: python pytorch_initial.py FILE DATA."""

import sys
from pathlib import Path

import torch
from labelled_images import load
from safetensors.torch import save_file

import autoencoder

file, data = map(Path, sys.argv[1:])
images, labels = load(data, "t10k")
torch.manual_seed(0)
model = autoencoder.Autoencoder().requires_grad_(False)
# This moves BatchNorm's buffers off their initial values.
autoencoder.loss(model, images, labels)
save_file(model.state_dict(), file)
print(autoencoder.loss(model.eval(), images, labels).item())
