"""Shuffled batches from Parquet with no model: Python loaders, and bare decoding as the floor.

loader.py make DIR writes the table (2,000,000 rows, 13 float and 26 integer columns and a label).
loader.py decode|arrow-shuffle|petastorm DIR times one epoch in batches of 4,096.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BATCH, BUFFER = 4096, 250_000


def make(folder: Path) -> int:
    rng, rows = np.random.default_rng(0), 250_000
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(8):
        columns: dict[str, object] = {f"f{i}": rng.random(rows, dtype="f4") for i in range(13)}
        columns |= {f"c{i}": rng.zipf(1.2, rows) % 100_000 for i in range(26)}
        table = pa.table(columns | {"label": rng.integers(0, 2, rows)})
        pq.write_table(table, folder / f"part-{part}.parquet", row_group_size=50_000)
    return 8 * rows


def decode(folder: Path) -> int:
    return sum(pq.read_table(path).num_rows for path in folder.glob("*.parquet"))


def arrow_shuffle(folder: Path) -> int:
    """A careful hand-written loader: read a buffer's worth, permute it, stack each batch's columns."""
    rng, rows = np.random.default_rng(0), 0
    for path in folder.glob("*.parquet"):
        table = pq.read_table(path)
        columns = [c.to_numpy() for c in table.take(rng.permutation(table.num_rows)).columns]
        for at in range(0, table.num_rows, BATCH):
            batch = [np.stack([c[at : at + BATCH] for c in group], 1) for group in (columns[:13], columns[13:])]
            rows += len(batch[0])
    return rows


def with_petastorm(folder: Path) -> int:
    from petastorm import make_batch_reader
    from petastorm.pytorch import BatchedDataLoader

    reader = make_batch_reader(folder.resolve().as_uri(), workers_count=2, num_epochs=1)
    with BatchedDataLoader(reader, batch_size=BATCH, shuffling_queue_capacity=BUFFER) as loader:
        return sum(len(batch["label"]) for batch in loader)


if __name__ == "__main__":
    if sys.argv[1] == "petastorm":
        import petastorm.pytorch as _  # noqa: F401  (import time is not loading time)
    job = {"make": make, "decode": decode, "arrow-shuffle": arrow_shuffle, "petastorm": with_petastorm}[sys.argv[1]]
    start = time.perf_counter()
    rows = job(Path(sys.argv[2]))
    print(json.dumps({"rows_per_s": round(rows / (time.perf_counter() - start)), "rows": rows}))
