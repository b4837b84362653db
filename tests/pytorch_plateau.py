"""Prints each epoch's rate under PyTorch's ReduceLROnPlateau: python pytorch_plateau.py LOSSES SETTINGS, in JSON."""

import json
import sys

import torch

losses, settings = map(json.loads, sys.argv[1:])
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, threshold_mode="abs", **settings)
rates = []
for loss in losses:
    rates.append(optimizer.param_groups[0]["lr"])
    scheduler.step(loss)
print(json.dumps(rates))
