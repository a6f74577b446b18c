"""DINOv2 (Oquab and others, 2023): a ViT that learned with no labels, and scales each layer's output."""

import math
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from numbaformer import nn, ops
from numbaformer.core.module import Module, Parameter
from numbaformer.core.tensor import Tensor
from numbaformer.core.tensor_files import Pending
from numbaformer.errors import InputError
from numbaformer.nn import Config
from numbaformer.pretrained.families import vit
from numbaformer.pretrained.folders import Overlay
from numbaformer.pretrained.preprocessors import PREPROCESSOR, make_preprocessor, read_settings

_OF_A_BACKBONE = "stage_names", "out_features", "out_indices", "apply_layernorm", "reshape_hidden_states"
_SHARPNESS = -0.75  # of PyTorch's bicubic filter


class Block(vit.Block):
    def __init__(self, config: Config, rng: Generator) -> None:
        super().__init__(config, rng)
        self.attention_scale = Parameter(np.ones(config.width))  # LayerScale (Touvron and others, 2021)
        self.feed_forward_scale = Parameter(np.ones(config.width))

    def __call__(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x)) * self.attention_scale
        return x + self.feed_forward(self.feed_forward_norm(x)) * self.feed_forward_scale


class ClassAndPatches(Module):
    """What a classifier reads: the class token, and beside it the mean of the patches."""

    def __init__(self, config: Config) -> None:
        self.length = config.max_length

    def __call__(self, x: Tensor) -> Tensor:
        first, total = ops.pool(x, "first"), self.length * ops.pool(x, "mean")
        return ops.concatenate(first, (total - first) / (self.length - 1))


class Dinov2(vit.Vit):
    block = Block

    def sequence_head(self, config: Config, rng: Generator) -> nn.Layer:
        return ClassAndPatches(config)

    def pooled_width(self, config: Config) -> int:
        return 2 * config.width

    def overrides(self, overlay: Overlay) -> dict[str, Any]:
        """It reads pictures of any size, so its preprocessor decides."""
        patching = make_preprocessor(read_settings(overlay, self.preprocessor_class), 1).patching
        if patching.height != patching.width:
            raise InputError(
                f"for DINOv2, size and crop_size are supported only as a square ({PREPROCESSOR})"
            )
        return {"image_size": patching.height}

    def read_config(self) -> Config:
        settings = self.settings
        settings.require("use_swiglu_ffn", False)
        settings.ignore("layerscale_value", "use_mask_token", *_OF_A_BACKBONE)
        if not settings.values.get("drop_path_rate"):  # of any other, the user is told that it is unused
            settings.ignore("drop_path_rate")
        ffn_width = int(settings.get("hidden_size", 768) * settings.positive("mlp_ratio", 4))
        return self.shape(ffn_width, usual_eps=1e-6)

    def our_layout(self, ours: str, values: NDArray[Any]) -> NDArray[Any]:
        """The table of positions is resized to the picture's grid once, as it is loaded."""
        values = super().our_layout(ours, values)
        if ours != "embedding.positions" or values.ndim != 2:
            return values
        stored, (wanted, _) = math.isqrt(max(0, len(values) - 1)), self.patching().grid
        if stored in (0, wanted) or stored**2 + 1 != len(values):
            return values
        grid, weights = values[1:].astype(np.float64).reshape(stored, stored, -1), _bicubic(stored, wanted)
        resized = np.einsum("yi,xj,ijf->yxf", weights, weights, grid, optimize=True)
        return np.vstack([values[:1].astype(np.float64), resized.reshape(wanted**2, -1)])

    def unadapt(self, tensors: dict[str, Pending]) -> dict[str, Pending]:
        """transformers looks for the mask token, which only pre-training reads."""
        tensors = super().unadapt(tensors)
        if not self.settings.get("use_mask_token", True):
            return tensors
        [name] = (name for name in tensors if name.endswith("cls_token"))
        shape = tensors[name].shape[1:]
        return tensors | {name.replace("cls", "mask"): Pending(shape, lambda: np.zeros(shape, np.float32))}

    model_type, class_name, prefix = "dinov2", "Dinov2", "dinov2."
    preprocessor_class, usual_patch_size = "BitImageProcessor", 14
    lr_factor = 0.1
    names = {
        **vit.Vit.names,
        "encoder.blocks.{}.attention_norm": "encoder.layer.{}.norm1",
        "encoder.blocks.{}.attention.query_key_value": tuple(
            f"encoder.layer.{{}}.attention.{x}_proj" for x in "qkv"
        ),
        "encoder.blocks.{}.attention.output": "encoder.layer.{}.attention.o_proj",
        "encoder.blocks.{}.attention_scale": "encoder.layer.{}.layer_scale1.lambda1",
        "encoder.blocks.{}.feed_forward_norm": "encoder.layer.{}.norm2",
        "encoder.blocks.{}.feed_forward.expand": "encoder.layer.{}.mlp.fc1",
        "encoder.blocks.{}.feed_forward.contract": "encoder.layer.{}.mlp.fc2",
        "encoder.blocks.{}.feed_forward_scale": "encoder.layer.{}.layer_scale2.lambda1",
    }
    renamed = {older: newer for older, newer in vit.Vit.renamed.items() if older.startswith("attention")}


def _bicubic(given: int, wanted: int) -> NDArray[np.float64]:
    """`[wanted, given]`: each new place's weights on its four nearest old ones (Keys, 1981)."""
    places = (np.arange(wanted) + 0.5) * given / wanted - 0.5
    weights = np.zeros((wanted, given))
    for step in range(-1, 3):
        neighbours = np.floor(places).astype(int) + step
        d, a = abs(places - neighbours), _SHARPNESS
        near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
        weights[np.arange(wanted), neighbours.clip(0, given - 1)] += np.where(d <= 1, near, far)
    return weights
