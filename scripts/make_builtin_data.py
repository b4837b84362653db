"""Writes pipelines/data/fashion-mnist.parquet from Debian's package dataset-fashion-mnist."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROWS = 6000
SOURCE = Path("/usr/share/datasets/fashion-mnist")
TARGET = Path(__file__).resolve().parent.parent / "pipelines/data/fashion-mnist.parquet"


def values(name: str, header_bytes: int, count: int) -> pa.Array:
    with gzip.open(SOURCE / name) as file:
        return pa.array(np.frombuffer(file.read(), np.uint8, count, header_bytes))


def main() -> None:
    pixels = values("train-images-idx3-ubyte.gz", 16, ROWS * 784)
    labels = values("train-labels-idx1-ubyte.gz", 8, ROWS)
    table = pa.table({"image": pa.FixedSizeListArray.from_arrays(pixels, 784), "label": labels})
    pq.write_table(table, TARGET, row_group_size=500, compression="zstd", compression_level=19)


if __name__ == "__main__":
    main()
