"""Trains the autoencoder for 30 epochs on MNIST as 50 MB of Parquet, and compares late epochs with early ones.

The model is far slower than the reader, so memory would grow if the reader ran ahead or a step leaked.
"""

import argparse
import gzip
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from programs import epoch_lines, train


def write_parquet(mnist: Path, path: Path) -> None:
    def values(name: str, header_bytes: int) -> pa.Array:
        return pa.array(np.frombuffer(gzip.decompress((mnist / name).read_bytes()), np.uint8, offset=header_bytes))

    images = pa.FixedSizeListArray.from_arrays(values("train-images-idx3-ubyte.gz", 16), 784)
    table = pa.table({"image": images, "label": values("train-labels-idx1-ubyte.gz", 8)})
    pq.write_table(table, path, row_group_size=500, compression="none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="the directory of MNIST's gzipped IDX files")
    with tempfile.TemporaryDirectory() as name:
        data = Path(name) / "mnist.parquet"
        write_parquet(parser.parse_args().mnist, data)
        train(Path(name), 1, "--train", data, "--epochs", 30, "--shuffle-buffer", 10_000, "-w", 2)
        lines = epoch_lines(Path(name))
    print("| median of | epochs 2 to 6 | epochs 26 to 30 | ratio |\n|---|---|---|---|")
    for title, field, unit in [("seconds", "seconds", 1), ("resident MB", "rss_bytes", 1e6)]:
        early, late = (statistics.median(line[field] / unit for line in part) for part in (lines[1:6], lines[-5:]))
        print(f"| {title} | {early:.1f} | {late:.1f} | {late / early:.2f} |")


if __name__ == "__main__":
    main()
