"""Labelled images for the PyTorch scripts, from a Parquet file or a directory of MNIST."""

import pyarrow.parquet as pq
import torch

import autoencoder


def load(data, split):
    if data.is_dir():
        return autoencoder.mnist(data, split)
    table = pq.read_table(data)
    images = torch.tensor(table["image"].combine_chunks().values.to_numpy()).view(-1, 784)
    return images, torch.tensor(table["label"].to_numpy()).long()
