"""Generated pictures with detail at every scale, so that as JPEGs they are about as large as photographs.

python photos.py FOLDER COUNT writes class folders of JPEGs of ImageNet's usual size.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

DISTINCT = 100


def photo(generator: np.random.Generator, width: int, height: int) -> Image.Image:
    pixels = np.full((height, width, 3), 128.0)
    for cell, strength in [(96, 40.0), (24, 20.0), (6, 12.0), (2, 8.0)]:
        # The finest detail has no colour, as in a photograph.
        for channels in [[0], [1], [2]] if cell > 6 else [[0, 1, 2]]:
            noise = generator.normal(0, strength, (height // cell + 2, width // cell + 2)).astype(np.float32)
            layer = Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)
            pixels[..., channels] += np.array(layer)[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_images(folder: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    paths = [folder / f"class-{at % 10}" / f"{at}.jpg" for at in range(count)]
    for at, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if at < DISTINCT:
            photo(generator, *((500, 375) if at % 4 else (375, 500))).save(path, quality=96)
        else:
            shutil.copy(paths[at % DISTINCT], path)
    print(f"{count} JPEGs of {np.mean([path.stat().st_size for path in paths]) / 1000:.0f} kB")


if __name__ == "__main__":
    write_images(Path(sys.argv[1]), int(sys.argv[2]))
