"""Writes inputs, weights and what PyTorch makes of them: python pytorch_recurrent.py FILE."""

import sys

import torch
from safetensors.torch import save_file

torch.manual_seed(0)
windows, nodes, days, inputs, hidden = 3, 5, 40, 4, 7
x = torch.randn(windows, nodes, days, inputs, dtype=torch.double, requires_grad=True)
adjacency = torch.rand(nodes, nodes, dtype=torch.double).softmax(1)
target = torch.randn(windows, nodes, days, hidden, dtype=torch.double)
target[torch.rand(target.shape) < torch.tensor([0.2, 1.0, 0.9]).view(-1, 1, 1, 1)] = torch.nan
shapes = {"ih": (inputs, 4 * hidden), "hh": (hidden, 4 * hidden), "q": (hidden, hidden)}
shapes = {f"weight_{name}": shape for name, shape in shapes.items()} | {"bias": (4 * hidden,), "bias_q": (hidden,)}
graph = {name: (torch.randn(shape, dtype=torch.double) / 3).requires_grad_() for name, shape in shapes.items()}

h = c = x.new_zeros(windows, nodes, hidden)
states = []
for day in x.unbind(2):
    i, f, g, o = (day @ graph["weight_ih"] + h @ graph["weight_hh"] + graph["bias"]).chunk(4, -1)
    c = f.sigmoid() * (c + adjacency @ (h @ graph["weight_q"] + graph["bias_q"]).tanh()) + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    states.append(h)
lstm = torch.nn.LSTM(inputs, hidden, batch_first=True).double()
plain = lstm(x.flatten(0, 1))[0].unflatten(0, (windows, nodes))

saved = {"x": x, "adjacency": adjacency, "target": target}
for kind, output, named in [("graph", torch.stack(states, 2), graph), ("plain", plain, dict(lstm.named_parameters()))]:
    named = {f"{kind}.{name}": tensor for name, tensor in named.items()} | {"x": x}
    loss = (output - target)[~target.isnan()].square().mean().sqrt()
    gradients = torch.autograd.grad(loss, list(named.values()))
    saved |= named | {f"{kind} output": output, f"{kind} loss": loss}
    saved |= {f"{kind} gradient {name}": gradient for name, gradient in zip(named, gradients, strict=True)}
save_file({name: tensor.detach().float().contiguous() for name, tensor in saved.items()}, sys.argv[1])
print("null")
