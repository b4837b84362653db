"""Writes the same generated clicks as Parquet, CSV and prebatched TFRecords: python clicks.py DIR.

With a second argument, a run directory, it scores that run's model on them in PyTorch instead.
"""

import csv
import json
import struct
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

folder, rng, ROWS = Path(sys.argv[1]), np.random.default_rng(0), 203
columns = {
    "display_id": np.arange(ROWS) // 7,
    "label": (np.arange(ROWS) % 7 == np.arange(ROWS) // 7 % 7).astype(int),
    "is_leak": (rng.random(ROWS) < 0.1).astype(int),
    "ad": rng.integers(0, 40, ROWS),
    "hour": rng.integers(0, 3, ROWS),
    "topics": rng.integers(-1, 9, (ROWS, 3)),
    "views": (rng.integers(0, 64, ROWS) / 64).astype("f4"),
}


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % (1 << 32))


def record(rows):
    features = b""
    for name, values in columns.items():
        flat = values[rows].ravel()
        kind, packed = (2, flat.tobytes()) if name == "views" else (3, b"".join(map(varint, flat.tolist())))
        features += field(1, field(1, name.encode()) + field(2, field(kind, field(1, packed))))
    payload = field(1, features)
    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def write():
    lists = {name: values.tolist() for name, values in columns.items()}
    pq.write_table(pa.table(lists), folder / "clicks.parquet", row_group_size=50)
    with open(folder / "clicks.csv", "w", newline="") as file:
        csv.writer(file).writerows([lists, *zip(*lists.values(), strict=True)])
    (folder / "part-r-00000").write_bytes(b"".join(record(slice(at, at + 16)) for at in range(0, ROWS, 16)))


def score(run):
    import torch
    import torch.nn.functional as F
    from safetensors.torch import load_file

    w, data = load_file(run / "model.safetensors"), {name: torch.tensor(values) for name, values in columns.items()}
    views, present = data["views"][:, None], (data["topics"] >= 0)[..., None]
    wide = (
        w["wide.bias"] + views @ w["wide.weight"].T + (w["wide.tables.topics.weight"][data["topics"]] * present).sum(1)
    )
    wide += w["wide.tables.ad.weight"][data["ad"]] + w["wide.tables.hour.weight"][data["hour"]]
    topics = (w["deep.input.topics.weight"][data["topics"]] * present).sum(1) / present.sum(1).clamp(min=1)
    units = torch.cat([w["deep.input.ad.weight"][data["ad"]], F.one_hot(data["hour"]), topics, views], 1)
    for layer in ["deep.hidden.0", "deep.hidden.1"]:
        units = F.linear(units, w[f"{layer}.weight"], w[f"{layer}.bias"]).relu()
    scores = (wide + F.linear(units, w["deep.output.weight"], w["deep.output.bias"])).double().sigmoid()[:, 0]
    clicked = data["label"] == 1

    def mean_precision(ranked):
        return (1 / (ranked.view(-1, 7) >= ranked[clicked][:, None]).sum(1).double()).mean().item()

    return {
        "scores": scores.tolist(),
        "loss": F.binary_cross_entropy(scores, clicked.double()).item(),
        "auc": (scores[clicked][:, None] > scores[~clicked]).double().mean().item(),
        "accuracy": ((scores > 0.5) == clicked).double().mean().item(),
        "map": mean_precision(scores),
        "map_with_leak": mean_precision(scores + data["is_leak"]),
    }


print(json.dumps(score(Path(sys.argv[2])) if len(sys.argv) > 2 else write()))
