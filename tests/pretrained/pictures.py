"""Tiny random ViTs and DINOv2s that transformers saves, and made-up photos."""

import numpy as np
import torch
import transformers
from PIL import Image

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
SHAPES = {
    "ViT": SHAPE | {"image_size": 16, "intermediate_size": 48},
    "Dinov2": SHAPE | {"image_size": 28, "mlp_ratio": 2},  # its positions are resized from 7 by 7
}
PROCESSORS = {
    "ViT": lambda: transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}),
    "Dinov2": lambda: transformers.BitImageProcessorPil(size={"shortest_edge": 20}, crop_size=16),
}
HEADS = "Model", "ForImageClassification"
CLASSES = [(family, head) for family in SHAPES for head in HEADS]
COLOURS = {"red": (200, 60, 60), "绿": (60, 200, 60), "blue": (60, 60, 200)}


def make(folder, family, head, **changes):
    """The torch model, after saving it with its image processor."""
    torch.manual_seed(0)
    labels = {"id2label": {0: "cat", 1: "dog", 2: "red"}} if "Classification" in head else {}
    config = getattr(transformers, f"{family}Config")(**SHAPES[family] | labels | changes)
    model = getattr(transformers, family + head)(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # biases start at 0 and norms at 1, which would hide a mix-up
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    PROCESSORS[family]().save_pretrained(folder)
    return model


def photo(seed, colour=(128, 128, 128)):
    """Noise round a colour, of a size that the seed decides."""
    rng = np.random.default_rng(seed)
    pixels = rng.normal(colour, 40, (*rng.integers(20, 50, 2), 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_photos(folder, each=8, seed=0):
    """A folder for each colour. Returns the paths with their labels."""
    rows = []
    for label, colour in COLOURS.items():
        (folder / label).mkdir(parents=True)
        for number in range(each):
            photo([seed, len(rows)], colour).save(path := folder / label / f"{number}.png")
            rows.append((path, label))
    return rows


def pixel_values(folder, paths):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")["pixel_values"]


def their_outputs(model, values):
    """Logits, or the class token's embedding."""
    found = model(pixel_values=values)
    return found.logits if "logits" in found else found.last_hidden_state[:, 0]


def our_outputs(pipe, paths):
    if pipe.task.name == "embed":
        return pipe.embed(paths)
    return pipe.engine.logits([pipe.task.encode(path).inputs for path in paths])
