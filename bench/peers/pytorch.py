"""The same models in eager PyTorch, as a careful user would write them.

Fused QKV, `scaled_dot_product_attention`, fused AdamW and tied embeddings; no mask where no row is padded,
and no wait for the GPU. Parameters have numbaformer's names, so that the two can share first weights.
"""

from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from numbaformer.nn import Config
from numbaformer.nn.embedding import sinusoids


class Attention(nn.Module):
    def __init__(self, config: Config, causal: bool = False, cross: bool = False) -> None:
        super().__init__()
        self.heads, self.causal, width = config.heads, causal, config.width
        if cross:
            self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        else:
            self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None, memory: Tensor | None = None) -> Any:
        if memory is None:
            parts = self.query_key_value(x).chunk(3, -1)
        else:
            parts = self.query(x), *self.key_value(memory).chunk(2, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=self.causal)
        return self.output(out.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.expand = nn.Linear(config.width, config.ffn_width)
        self.contract = nn.Linear(config.ffn_width, config.width)
        self.activation = nn.ReLU(inplace=True) if config.activation == "relu" else nn.GELU()

    def forward(self, x: Tensor) -> Any:
        return self.contract(self.activation(self.expand(x.flatten(0, 1)))).view_as(x)


class Block(nn.Module):
    def __init__(self, config: Config, causal: bool, cross: bool) -> None:
        super().__init__()
        self.pre_norm, self.dropout = config.norm == "pre", nn.Dropout(config.dropout)
        self.attention, self.attention_norm = Attention(config, causal), nn.LayerNorm(config.width)
        if cross:
            self.cross_attention, self.cross_norm = Attention(config, cross=True), nn.LayerNorm(config.width)
        self.feed_forward, self.feed_forward_norm = FeedForward(config), nn.LayerNorm(config.width)

    def forward(self, x: Tensor, mask: Tensor | None, memory: Tensor | None) -> Any:
        x = self.wrap(self.attention, self.attention_norm, x, None if self.attention.causal else mask)
        if memory is not None:
            x = self.wrap(self.cross_attention, self.cross_norm, x, mask, memory)
        return self.wrap(self.feed_forward, self.feed_forward_norm, x)

    def wrap(self, layer: nn.Module, norm: nn.Module, x: Tensor, *more: Any) -> Any:
        if self.pre_norm:
            return x + self.dropout(layer(norm(x), *more))
        return norm(x + self.dropout(layer(x, *more)))


class Stack(nn.Module):
    def __init__(self, config: Config, layers: int, causal: bool = False, cross: bool = False) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config, causal, cross) for _ in range(layers))
        self.norm = nn.LayerNorm(config.width) if config.norm == "pre" else nn.Identity()

    def forward(self, x: Tensor, mask: Tensor | None = None, memory: Tensor | None = None) -> Any:
        for block in self.blocks:
            x = block(x, mask, memory)
        return self.norm(x)


class Embedding(nn.Module):
    positions: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.scale, self.dropout = config.width**0.5, nn.Dropout(config.dropout)
        self.table = nn.Parameter(torch.randn(config.vocab_size, config.width) / self.scale)
        positions = torch.from_numpy(sinusoids(config.max_length, config.width)).float()
        self.register_buffer("positions", positions, persistent=False)

    def forward(self, ids: Tensor) -> Any:
        return self.dropout(
            torch.add(self.positions[: ids.shape[1]], F.embedding(ids, self.table), alpha=self.scale)
        )


class Peer(nn.Module):
    """A model of one of the three kinds, with its optimiser."""

    def __init__(
        self, kind: str, config: Config, label_smoothing: float, device: str, precision: str, lr: float
    ) -> None:
        super().__init__()
        self.kind, self.label_smoothing, self.device, self.precision = (
            kind,
            label_smoothing,
            device,
            precision,
        )
        self.embedding = Embedding(config)
        if kind != "LanguageModel":
            self.encoder = Stack(config, config.encoder_layers)
        if kind == "Classifier":
            self.head = nn.Linear(config.width, 2)
        else:
            self.decoder = Stack(config, config.decoder_layers, causal=True, cross=kind == "Seq2Seq")
        self.to(device)
        self.weights = list(self.parameters())
        groups = [
            {"params": [p for p in self.weights if p.ndim > 1]},
            {"params": [p for p in self.weights if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, lr=lr, fused=True)

    def send(self, array: Any) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device == "cuda" else tensor

    def pad(self, rows: list[list[int]]) -> tuple[Tensor, Tensor | None]:
        """Ids, and which are real, or None if they all are."""
        lengths = np.fromiter(map(len, rows), np.int64)
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(real.shape, np.int64)
        ids[real] = np.fromiter(chain.from_iterable(rows), np.int64, lengths.sum())
        return self.send(ids), None if real.all() else self.send(real)

    def forward(self, inputs: list[list[int]], targets: Any) -> Tensor:
        memory = mask = None
        if self.kind != "LanguageModel":
            source, real = self.pad(inputs)
            mask = None if real is None else real[:, None, None, :]
            memory = self.encoder(self.embedding(source), mask)
            if self.kind == "Classifier":
                pooled = (
                    memory.mean(1) if real is None else (memory * real[..., None]).sum(1) / real.sum(1, True)
                )
                return F.cross_entropy(
                    self.head(pooled), self.send(np.array(targets)), label_smoothing=self.label_smoothing
                )
        ids, real = self.pad(inputs if targets is None else targets)
        following = ids[:, 1:] if real is None else ids[:, 1:].masked_fill(~real[:, 1:], -100)
        return self.loss(self.decoder(self.embedding(ids[:, :-1]), mask, memory), following)

    def loss(self, hidden: Tensor, following: Tensor) -> Tensor:
        logits = F.linear(hidden, self.embedding.table)
        return F.cross_entropy(
            logits.flatten(0, 1), following.flatten(), label_smoothing=self.label_smoothing
        )

    def compile_parts(self) -> None:
        """`torch.compile` on all but the batching."""
        torch.compiler.reset()
        self.loss = torch.compile(self.loss)
        for module in self.modules():
            if isinstance(module, Block | Embedding):
                module.compile()

    def step(self, inputs: list[list[int]], targets: Any) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.precision == "bfloat16"):
            loss: Tensor = self(inputs, targets)
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.detach()
