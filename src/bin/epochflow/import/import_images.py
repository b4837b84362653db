"""Reads how an image processor scales, crops and normalises, and checks that reading against the processor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from import_graphs import Refusal

# These are Pillow's numbers for its filters.
BILINEAR = 2
BICUBIC = 3
# From this size on, ConvNeXt's processor does not crop.
CONVNEXT_WARPS = 384


def image_settings(processor: Any, channels: int) -> dict[str, Any]:
    is_timm = hasattr(processor, "data_config")
    settings = of_timm(processor.data_config) if is_timm else of_transformers(processor.to_dict(), channels)
    if settings["channels"] not in (1, 3):
        raise Refusal(f"the model takes images of {settings['channels']} channels; choose one for grey or RGB")
    check(processor, settings)
    return settings


def of_timm(config: dict[str, Any]) -> dict[str, Any]:
    channels, height, width = config["input_size"]
    scaled = [math.floor(side / config["crop_pct"]) for side in (height, width)]
    keeps_proportions = config.get("crop_mode") != "squash" and height == width
    return {
        "channels": channels,
        "height": height,
        "width": width,
        "resize": {"shorter_side": scaled[0]} if keeps_proportions else {"exact": scaled},
        "bicubic": config["interpolation"] == "bicubic",
        "scale": 1 / 255,
        "mean": list(config["mean"]),
        "std": list(config["std"]),
    }


def of_transformers(config: dict[str, Any], channels: int) -> dict[str, Any]:
    size = {key: value for key, value in dict(config.get("size") or {}).items() if value}
    side = size.get("shortest_edge")
    if side and config.get("crop_pct"):
        shape = [side, side]
        resize = {"shorter_side": int(side / config["crop_pct"])} if side < CONVNEXT_WARPS else {"exact": shape}
    elif side or {"height", "width"} <= set(size):
        shape = [side, side] if side else [size["height"], size["width"]]
        resize = {"shorter_side": side} if side else {"exact": shape}
        if config.get("do_center_crop") and config.get("crop_size"):
            shape = [config["crop_size"]["height"], config["crop_size"]["width"]]
    else:
        raise Refusal(f"the image processor has the size {size}; give it a height and a width, and save it again")

    def per_channel(key: str, otherwise: float) -> list[float]:
        values = config.get(key) if config.get("do_normalize") else otherwise
        return [float(value) for value in np.broadcast_to(np.asarray(values), channels)]

    return {
        "channels": channels,
        "height": shape[0],
        "width": shape[1],
        "resize": resize,
        "bicubic": int(config.get("resample", BILINEAR)) == BICUBIC,
        "scale": config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0,
        "mean": per_channel("image_mean", 0.0),
        "std": per_channel("image_std", 1.0),
    }


def check(processor: Any, settings: dict[str, Any]) -> None:
    """Refuses a processor that does more than the settings say, since the model would then train on other pixels."""
    from PIL import Image

    y, x = np.mgrid[:300, :400]
    waves = np.stack([np.sin(x / 40 + y / 70), np.cos(y / 35), np.sin(x / 90)], axis=-1)
    image = Image.fromarray((127 + 120 * waves).astype(np.uint8)).convert("RGB" if settings["channels"] == 3 else "L")
    expected = np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0])

    side = settings["resize"].get("shorter_side")
    height, width = (side, side * 400 // 300) if side else settings["resize"]["exact"]
    pixels = np.atleast_3d(np.asarray(image.resize((width, height), BICUBIC if settings["bicubic"] else BILINEAR)))
    top = round((height - settings["height"]) / 2)
    left = round((width - settings["width"]) / 2)
    pixels = pixels[top : top + settings["height"], left : left + settings["width"]]
    found = ((pixels * settings["scale"] - settings["mean"]) / settings["std"]).transpose(2, 0, 1)
    if found.shape != expected.shape or np.abs(found - expected).mean() > 0.05 * expected.std():
        raise Refusal(
            f"{type(processor).__name__} does more than scale, crop and normalise; save the model into a folder with "
            "a ViTImageProcessor, and import that"
        )
