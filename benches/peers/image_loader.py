"""torchvision's DataLoader from folders of JPEGs to normalised crops: python image_loader.py FOLDER WORKERS DECODER.

The decoder is pillow or torchvision. Its workers hand over bytes, unless a fourth argument asks for the usual floats.
It prints one JSON line.
"""

import json
import sys
import time

import torch
import torchvision
from torchvision.transforms import v2

if __name__ == "__main__":
    torch.set_num_threads(1)
    started = time.perf_counter()
    decoder = {"pillow": torchvision.datasets.folder.pil_loader, "torchvision": torchvision.io.decode_image}[
        sys.argv[3]
    ]
    mean, std = (255 * torch.tensor(one).view(3, 1, 1) for one in [(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])

    def normalize(pixels: torch.Tensor) -> torch.Tensor:
        return pixels if pixels.is_floating_point() else pixels.float().sub_(mean).div_(std)

    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor(), *[normalize] * len(sys.argv[4:])]
    images = torchvision.datasets.ImageFolder(sys.argv[1], v2.Compose(steps), loader=decoder)
    loader = torch.utils.data.DataLoader(images, 64, True, num_workers=int(sys.argv[2]), multiprocessing_context="fork")
    rows = sum(len(normalize(batch)) for batch, _ in loader)
    print(json.dumps({"rows": rows, "seconds": time.perf_counter() - started}))
