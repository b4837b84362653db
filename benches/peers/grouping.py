"""Hugging Face `datasets` from Parquet files of token ids to shuffled batches: python grouping.py FOLDER PROCESSES.

It joins and cuts the documents as transformers' language modelling example does, and prints one JSON line.
"""

import itertools
import json
import sys
import tempfile
import time

import datasets
import torch

CONTEXT = 1024
BATCH = 64


def group(batch: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
    joined = list(itertools.chain.from_iterable(batch["input_ids"]))
    return {"input_ids": [joined[start : start + CONTEXT] for start in range(0, len(joined) - CONTEXT + 1, CONTEXT)]}


if __name__ == "__main__":
    datasets.disable_progress_bars()
    processes = int(sys.argv[2])
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        documents = datasets.Dataset.from_parquet(f"{sys.argv[1]}/*.parquet", cache_dir=cache)
        sequences = documents.map(group, batched=True, num_proc=processes if processes > 1 else None)
        batches = sequences.shuffle(0).with_format("numpy").iter(BATCH)
        tokens = sum(torch.from_numpy(batch["input_ids"]).numel() for batch in batches)
        ended = time.perf_counter()
    print(json.dumps({"tokens": tokens, "seconds": ended - started}))
