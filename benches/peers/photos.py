"""Generated pictures with detail at every scale, so that as JPEGs they are about as large as photographs."""

import numpy as np
from PIL import Image


def photo(generator: np.random.Generator, width: int, height: int) -> Image.Image:
    pixels = np.full((height, width, 3), 128.0)
    for cell, strength in [(96, 40.0), (24, 20.0), (6, 12.0), (2, 8.0)]:
        # The finest detail has no colour, as in a photograph.
        for channels in [[0], [1], [2]] if cell > 6 else [[0, 1, 2]]:
            noise = generator.normal(0, strength, (height // cell + 2, width // cell + 2)).astype(np.float32)
            layer = Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)
            pixels[..., channels] += np.array(layer)[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
