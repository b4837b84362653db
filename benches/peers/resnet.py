"""torchvision's ResNet-18, from a folder of JPEGs for each class, with a random crop and a flip.

Under DDP each process normalises its own rows, since SyncBatchNorm needs a GPU.
"""

import argparse
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torchvision
from torchvision import transforms

import common


def make_step(args: argparse.Namespace) -> Callable[[], None]:
    crop = [transforms.RandomResizedCrop(args.side, scale=(0.35, 1)), transforms.RandomHorizontalFlip()]
    normalise = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    loader = torch.utils.data.DataLoader(
        torchvision.datasets.ImageFolder(args.train, transforms.Compose(crop + normalise)),
        args.batch_size // args.processes,
        shuffle=True,
        drop_last=True,
        num_workers=args.loaders,
        pin_memory=args.device == "cuda",
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    layout = torch.contiguous_format if args.stock else torch.channels_last
    model = common.distribute(common.with_channels_last(torchvision.models.resnet18(num_classes=10), args), args)
    optimizer = torch.optim.SGD(
        model.parameters(), 0.05, momentum=0.9, weight_decay=5e-5, fused=None if args.stock else True
    )

    def step() -> None:
        images, labels = (tensor.to(args.device, non_blocking=True) for tensor in next(batches))
        optimizer.zero_grad()
        with common.autocast(args):
            loss = F.cross_entropy(model(images.contiguous(memory_format=layout)), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    parser = common.arguments(__doc__, batch_size=64, steps=20)
    parser.add_argument("--train", required=True)
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--loaders", type=int, default=1, help="the DataLoader's workers in each process")
    common.measure(make_step, parser.parse_args())
