"""Writes a small generated basin as a long table and as river-dl prepares it: python rivers.py DIR.

With a run directory too, it checks that run's predictions in PyTorch, and prints their scores.
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np

folder, rng = Path(sys.argv[1]), np.random.default_rng(0)
SEGMENTS, DAYS, SPLIT, WINDOW = np.array([7, 12, 100]), 100, 75, 20
dates = np.datetime64("2020-01-01") + np.arange(DAYS)
x = np.stack([10 + 5 * rng.standard_normal((3, DAYS)), np.full((3, DAYS), 0.7)], 2).astype("f4")
simulated = np.stack([x[..., 0] / 2, 100 * x[..., 0]], 2)
y = np.where(rng.random(simulated.shape) < 0.4, simulated + rng.random(simulated.shape), np.nan).astype("f4")
# With a segment that the table lacks, and in another order.
names, inf = np.array([100, 5, 7, 12]), np.inf
distances = np.array([[0, 1, -9, -4], [-1, 0, inf, inf], [9, inf, 0, 2], [4, inf, -2, 0]])
near = -distances[[2, 3, 0]][:, [2, 3, 0]]
links = near[near != 0]
adjacency = np.where(near != 0, 1 / (1 + np.exp((links.mean() - near) / links.std())), 0) + np.eye(3)
adjacency /= adjacency.sum(1, keepdims=True)


def write_table(name, later):
    rows = []
    for segment, day in np.ndindex(3, DAYS):
        values = np.concatenate([x[segment, day], simulated[segment, day], y[segment, day]]) + later * (day >= SPLIT)
        rows.append([SEGMENTS[segment], dates[day], *("" if np.isnan(value) else value for value in values)])
    header = ["seg_id_nat", "date", "seg_air", "seg_humid", "seg_tave_water", "seg_outflow", "temp_c", "flow"]
    with open(folder / name, "w", newline="") as file:
        csv.writer(file).writerows([header, *(rows[at] for at in np.random.default_rng(1).permutation(len(rows)))])


def write():
    write_table("river.csv", 0)
    write_table("other-future.csv", 50)
    np.savez_compressed(folder / "distances.npz", rowcolnames=names, updown=distances)
    x_mean, x_std, y_mean, y_std = x[:, :60].mean((0, 1)), x[:, :60].std((0, 1)), np.array([5.0]), np.array([2.0])
    arrays = {"x_mean": x_mean, "x_std": x_std, "y_mean": y_mean, "y_std": y_std, "dist_matrix": adjacency}
    arrays |= {"x_vars": ["seg_air", "seg_humid"], "y_obs_vars": ["temp_c"], "x_val": None, "y_obs_val": None}
    for part, starts in [("trn", [0, 20, 40]), ("tst", [SPLIT, SPLIT + 10])]:
        days = np.add.outer(starts, np.arange(WINDOW))
        whole = {"x": (x - x_mean) / (x_std + 1e-10), "y_obs": (y[..., :1] - y_mean) / y_std}
        whole |= {
            "y_pre": (simulated[..., :1] - y_mean) / y_std,
            "ids": SEGMENTS[:, None, None] + 0 * x[..., :1].astype(int),
        }
        for name, values in whole.items():
            arrays[f"{name}_{part}"] = np.concatenate(values[:, np.minimum(days, DAYS - 1)].swapaxes(0, 1))
        arrays[f"times_{part}"] = (dates[0] + days.repeat(3, 0)[..., None]).astype("datetime64[ns]")
        arrays[f"padded_{part}"] = days.repeat(3, 0)[..., None] >= DAYS
    np.savez_compressed(folder / "prepped.npz", **arrays)


def check(run):
    import pyarrow.parquet as pq
    import torch
    from safetensors.torch import load_file

    w, table = load_file(run / "model.safetensors"), pq.read_table(run / "predictions").to_pydict()
    assert list(zip(table["date"], table["seg_id_nat"], strict=True)) == [
        (date, segment) for date in dates[SPLIT:].tolist() for segment in SEGMENTS
    ]
    targets = [name for name in ["temp_c", "flow"] if name in table]
    ours = np.stack([np.reshape(table[name], (-1, 3)).T for name in targets], 2)

    scale = torch.stack([w["input_scale.seg_air"], w["input_scale.seg_humid"]], 1)
    h = c = torch.zeros(3, len(w["bias_q"]))
    for day in ((torch.tensor(x[:, -WINDOW:]) - scale[0]) / scale[1]).unbind(1):
        i, f, g, o = (day @ w["weight_ih"] + h @ w["weight_hh"] + w["bias"]).chunk(4, -1)
        messages = torch.tensor(adjacency).float() @ (h @ w["weight_q"] + w["bias_q"]).tanh()
        c = f.sigmoid() * (c + messages) + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    scale = torch.stack([w[f"target_scale.{name}"] for name in targets], 1)
    last = ((h @ w["dense.weight"].T + w["dense.bias"]) * scale[1] + scale[0]).numpy()

    observed = y[:, SPLIT:, : len(targets)]
    errors = np.nanmean((ours - observed) ** 2, (0, 1))
    scores = {"rmse": np.sqrt(errors).tolist(), "nse": (1 - errors / np.nanvar(observed, (0, 1))).tolist()}
    return scores | {
        "last_day_off": float(np.abs(last / ours[:, -1] - 1).max()),
        "mean": w["target_scale.temp_c"][0].item() - float(np.nanmean(y[:, :60, 0])),
    }


print(json.dumps(check(Path(sys.argv[2])) if len(sys.argv) > 2 else write()))
