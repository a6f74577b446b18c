"""ViT (Dosovitskiy and others, 2021): an encoder whose tokens are a class token and a picture's patches."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from numbaformer import nn, ops
from numbaformer.core.module import Constant, Module, Parameter, Source
from numbaformer.core.tensor import Inputs, Tensor
from numbaformer.core.tensor_files import Pending
from numbaformer.data.patches import CHANNELS, Patching
from numbaformer.errors import InputError
from numbaformer.nn import Config
from numbaformer.pretrained.family import BARE, Family, Head, HubHead, Names


class PatchEmbedding(nn.RowEmbedding):
    """Each patch is projected, the class token takes the first row's place, and all get their positions."""

    def __init__(self, config: Config, rng: Generator) -> None:
        positions = Parameter.zeros(config.max_length, config.width)
        super().__init__(
            config.input_width or 0, config.width, rng, positions=positions, dropout=config.dropout
        )
        self.class_token = Parameter.zeros(config.width)
        self.is_first = Constant(np.eye(config.max_length, 1))

    def __call__(self, rows: Inputs) -> Tensor:
        assert self.positions is not None
        patches = self.projection(self.checked(rows))
        is_class = ops.embed_positions(patches, self.is_first)  # [tokens, 1]
        x = (1 - is_class) * patches + is_class * self.class_token
        return ops.dropout(x + ops.embed_positions(x, self.positions), self.dropout)


class Block(Module):
    def __init__(self, config: Config, rng: Generator) -> None:
        width, dropout = config.width, config.dropout
        self.attention = nn.MultiHeadAttention(
            width, config.heads, rng, attention_dropout=config.attention_dropout, dropout=dropout
        )
        self.attention.query_key_value = nn.Linear(width, 3 * width, rng, config.bias)
        self.attention_norm = nn.LayerNorm(width, config.norm_eps)
        self.feed_forward = nn.MLP(width, config.ffn_width, rng, config.activation, dropout=dropout)
        self.feed_forward_norm = nn.LayerNorm(width, config.norm_eps)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.attention(self.attention_norm(x), residual=x)
        return self.feed_forward(self.feed_forward_norm(x), residual=x)


class Vit(Family):
    block = Block

    def embedding(self, config: Config, rng: Generator) -> PatchEmbedding:
        return PatchEmbedding(config, rng)

    def encoder(self, config: Config, rng: Generator) -> nn.Layer:
        blocks = [self.block(config, rng) for _ in range(config.encoder_layers)]
        return nn.Sequential(blocks, nn.LayerNorm(config.width, config.norm_eps))

    def read_config(self) -> Config:
        self.settings.ignore("encoder_stride")
        return self.shape(self.settings.get("intermediate_size", 3072), usual_eps=1e-12)

    def shape(self, ffn_width: int, usual_eps: float) -> Config:
        settings, patching = self.settings, self.patching()
        settings.require("num_channels", CHANNELS)
        width, heads = settings.get("hidden_size", 768), settings.get("num_attention_heads", 12)
        settings.require("head_dim", width // heads)
        return Config(
            input_width=patching.features,
            max_length=patching.length,
            width=width,
            heads=heads,
            ffn_width=ffn_width,
            encoder_layers=settings.get("num_hidden_layers", 12),
            decoder_layers=0,
            activation=settings.activation("hidden_act", "gelu"),
            norm="pre",
            norm_eps=settings.get("layer_norm_eps", usual_eps),
            bias=settings.get("qkv_bias", True),
            positions="learned",
            pooling="first",
            dropout=settings.get("hidden_dropout_prob", 0.0),
            attention_dropout=settings.get("attention_probs_dropout_prob", 0.0),
        )

    def patching(self) -> Patching:
        height, width = self.sides("image_size", 224)
        size, other = self.sides("patch_size", self.usual_patch_size)
        if size != other or size > min(height, width):
            raise InputError("patch_size is supported only as a square within the image_size (config.json)")
        return Patching(height, width, size)

    def sides(self, name: str, default: int) -> tuple[int, int]:
        given = self.settings.get(name, default)
        sides = given if isinstance(given, list) else [given, given]
        if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
            raise InputError(f"{name} must be one whole number or two, not {given!r:.40} (config.json)")
        return sides[0], sides[1]

    def offers(self, hub: HubHead) -> bool:
        return hub.key in self.heads

    def adapt(self, tensors: dict[str, Source]) -> dict[str, Source]:
        return {self._renamed(name, self.renamed): source for name, source in tensors.items()}

    def unadapt(self, tensors: dict[str, Pending]) -> dict[str, Pending]:
        back = {newer: older for older, newer in self.renamed.items()}
        return {self._renamed(name, back): tensor for name, tensor in tensors.items()}

    def _renamed(self, name: str, changes: Mapping[str, str]) -> str:
        for part, replacement in changes.items():
            name = name.replace(part, replacement)
        return name

    def our_layout(self, ours: str, values: NDArray[Any]) -> NDArray[Any]:
        """A convolution whose stride is its size is a linear layer on each patch."""
        if ours == "embedding.projection.weight" and values.ndim == 4:  # [width, channels, size, size]
            return values.transpose(0, 2, 3, 1).reshape(len(values), -1)
        if ours == "embedding.class_token":
            return values.ravel()
        return values[0] if ours == "embedding.positions" else values

    def their_layout(self, ours: str, tensor: Pending) -> Pending:
        if ours == "embedding.projection.weight":
            width, size = tensor.shape[0], math.isqrt(tensor.shape[1] // CHANNELS)

            def kernels() -> NDArray[Any]:
                return tensor.read().reshape(width, size, size, CHANNELS).transpose(0, 3, 1, 2)

            return Pending((width, CHANNELS, size, size), kernels)
        if ours in ("embedding.class_token", "embedding.positions"):
            shape = (1, 1, *tensor.shape)[-3:]
            return Pending(shape, lambda: tensor.read().reshape(shape))
        return tensor

    model_type, class_name, prefix = "vit", "ViT", "vit."
    preprocessor_class, usual_patch_size = "ViTImageProcessor", 16
    names: ClassVar[Names] = {
        "embedding.projection": "embeddings.patch_embeddings.projection",
        "embedding.class_token": "embeddings.cls_token",
        "embedding.positions": "embeddings.position_embeddings",
        "encoder.blocks.{}.attention_norm": "layers.{}.layernorm_before",
        "encoder.blocks.{}.attention.query_key_value": tuple(
            f"layers.{{}}.attention.{x}_proj" for x in "qkv"
        ),
        "encoder.blocks.{}.attention.output": "layers.{}.attention.o_proj",
        "encoder.blocks.{}.feed_forward_norm": "layers.{}.layernorm_after",
        "encoder.blocks.{}.feed_forward.expand": "layers.{}.mlp.fc1",
        "encoder.blocks.{}.feed_forward.contract": "layers.{}.mlp.fc2",
        "encoder.norm": "layernorm",
    }
    # Checkpoints keep the names of transformers 4. Its version 5, and so peft's adapters, have those above.
    renamed = {
        "attention.attention.query": "attention.q_proj",
        "attention.attention.key": "attention.k_proj",
        "attention.attention.value": "attention.v_proj",
        "attention.output.dense": "attention.o_proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
        "encoder.layer.": "layers.",
    }
    heads = {
        "embed_pictures": BARE,
        "classify_pictures": Head("ForImageClassification", {"head": "classifier"}),
    }
