"""Pillow and torchvision as references: python vision.py TASK FOLDER [WORD...]. It prints one JSON value."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image, ImageCms, ImageOps
from safetensors.torch import load_file, save_file
from torchvision import transforms as T

from photos import photo


def formats(folder):
    """Writes one picture in many ways, and what torchvision makes of each file."""
    generator = np.random.default_rng(0)
    picture = photo(generator, 200, 150)
    (folder / "all/0").mkdir(parents=True)

    def save(name, image=picture, **options):
        image.save(folder / "all/0" / name, **options)

    for name in ["plain.jpg", "plain.png", "lossy.webp", "plain.bmp"]:
        save(name)
    save("progressive.jpg", progressive=True, subsampling=0)
    save("lossless.webp", lossless=True)
    for mode, ending in [("L", "jpg"), ("CMYK", "jpg"), ("P", "png"), ("1", "bmp")]:
        save(f"{mode}.{ending}", picture.convert(mode))
    for width, height in [(37, 201), (431, 330), (901, 700), (1803, 1201)]:
        save(f"size-{width}.jpg", photo(generator, width, height), quality=90)
    for orientation, ending in [*((at, "jpg") for at in range(2, 9)), (6, "png"), (8, "webp")]:
        exif = Image.Exif()
        exif[274] = orientation
        save(f"turned-{orientation}.{ending}", exif=exif)
    save("turned-large.jpg", photo(generator, 1001, 757), exif=exif)
    (folder / "all/0/trailer.jpg").write_bytes((folder / "all/0/plain.jpg").read_bytes() + b"video \xff\xda")

    ways = {
        "squashed": T.Resize((48, 64)),
        "center": T.Compose([T.Resize(56), T.CenterCrop(48)]),
        "bicubic": T.Compose([T.Resize((60, 70), T.InterpolationMode.BICUBIC), T.CenterCrop((48, 64))]),
        "grey": T.Compose([T.Grayscale(), T.Resize((48, 64))]),
    }
    files = sorted((folder / "all/0").iterdir())
    images = [ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files]
    results = {name: torch.stack([T.PILToTensor()(way(one)) for one in images]) for name, way in ways.items()}
    save_file(results, folder / "expected.safetensors")

    drawn = Image.new("RGBA", (2, 1), (255, 255, 255, 0))
    drawn.putpixel((1, 0), (200, 100, 0, 128))
    drawn.save(folder / "drawn.png")
    picture.save(folder / "profile.jpg", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes())
    picture.save(folder / "moving.gif")
    return [file.name for file in files]


def draws(folder):
    """Writes a picture whose colours are its coordinates, and returns statistics of torchvision's random transforms."""
    torch.manual_seed(0)
    columns, lines = np.meshgrid(np.arange(250), np.arange(120))
    picture = Image.fromarray(np.stack([columns, 2 * lines, 0 * lines + 90], 2).astype("u1"))
    picture.save(folder / "ramp.png")
    small = picture.resize((16, 16), Image.BILINEAR)
    ways = {
        "resized": (picture, T.RandomResizedCrop(16, scale=(0.1, 0.9))),
        "padded": (small, T.RandomCrop(16, padding=4)),
        "flipped": (small, T.RandomHorizontalFlip()),
        "jittered": (small, T.ColorJitter(0.4, 0.5, 0.6, 0.2)),
    }
    results = {}
    for name, (image, way) in ways.items():
        drawn = torch.stack([T.PILToTensor()(way(image)) for _ in range(3000)]).float()
        results[name] = torch.stack([drawn.mean(0), drawn.std(0)])
    save_file(results, folder / "expected.safetensors")


def classes(folder, each="12", side="40"):
    """Writes folders whose pictures have their class's tint."""
    generator = np.random.default_rng(0)
    for part in ["train", "held"]:
        for label, name in enumerate(["ant", "bee", "cat"]):
            (folder / part / name).mkdir(parents=True)
            for at in range(int(each)):
                pixels = np.array(photo(generator, int(side) + 3 * (at % 7), int(side))) // 2
                pixels[..., label] += 40
                Image.fromarray(pixels).save(folder / part / name / f"{at}.{'png' if at % 2 else 'jpg'}")


def score(folder, run, side):
    """Also writes the images as torchvision has scaled them, into the folder `scaled`."""
    network = torchvision.models.resnet18(num_classes=3).eval()
    network.load_state_dict(load_file(folder / run / "model.safetensors"))
    normalize = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    scaled = torchvision.datasets.ImageFolder(folder / "held", T.Resize(int(side) * 8 // 7))
    for at, (image, label) in enumerate(scaled):
        path = folder / "scaled" / scaled.classes[label] / f"{at}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    way = T.Compose([T.CenterCrop(int(side)), T.ToTensor(), normalize])
    logits = network(torch.stack([way(image) for image, _ in scaled]))
    labels = torch.tensor(scaled.targets)
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    return {"loss": loss, "accuracy": (logits.argmax(1) == labels).double().mean().item()}


def pretrained(_):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])))
