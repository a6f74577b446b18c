"""A student's shape: some of its teacher's layers, or a narrow model of its own.

The shape is chosen by counting multiply-adds and not by a clock, so that a run can be repeated.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numbaformer.errors import InputError
from numbaformer.models import Model
from numbaformer.models.sizes import weight_bytes
from numbaformer.nn import Config
from numbaformer.recipes.student_options import SCRATCH, TEACHER
from numbaformer.training.problem_types import Array

# For each width, the depths that a narrow student may have.
_NARROW = {32: (1,), 64: (1, 2), 96: (2,), 128: (2, 3), 160: (3,), 192: (4,), 256: (4, 6), 384: (6,)}
# The same for a translator. Its largest is the preset `tiny`, whose hyperparameters all of them use.
_NARROW_TRANSLATORS = {32: (1,), 64: (2,), 96: (3,), 128: (4,)}
_HEAD_SIZE = 32
# The rest of the work for a token, as the multiply-adds that take as long.
_BESIDE_PRODUCTS = 250  # for each feature of a layer: attention, the norms and the activation
_BESIDE_LAYERS = 250_000  # tokenising, and making the result
_NEAR_ENOUGH = 0.9  # of the speedup that is asked for
_FEWEST_KEPT = 2  # layers. One of the teacher's learns less than several narrow ones that cost as much
_BLOCK = re.compile(r"(encoder|decoder)\.blocks\.(\d+)\.")
_DEPTHS = {"num_hidden_layers", "n_layers", "n_layer", "num_layers", "encoder_layers"}  # in a config.json
_OF_EACH_TOKEN = "embedding.table", "output", "output_bias"


class Shape(NamedTuple):
    config: Config
    start: str  # `TEACHER` or `SCRATCH`
    speedup: float  # as estimated

    def reaches(self, speedup: float) -> bool:
        return self.speedup >= _NEAR_ENOUGH * speedup

    def __str__(self) -> str:
        config = self.config
        layers = f"{config.encoder_layers} layer(s)"
        if config.decoder_layers:
            layers = f"{config.encoder_layers} encoder and {config.decoder_layers} decoder layer(s)"
        source = "taken from the teacher" if self.start == TEACHER else "trained from scratch"
        return f"{layers} of width {config.width}, {source}"


def cost(config: Config) -> float:
    """Of one token. A translator reads one and writes one, which it chooses from its whole vocabulary."""
    products = (weight_bytes(config, 1) - weight_bytes(config, 0)) // 4
    block = products + _BESIDE_PRODUCTS * config.width
    total = _BESIDE_LAYERS + config.encoder_layers * block
    if config.decoder_layers:
        cross_attention = 4 * config.width * config.key_width
        total += config.decoder_layers * (block + cross_attention) + config.vocab_size * config.width
    return total


def choose_shape(
    teacher: Config, vocab_size: int, speedup: float, start: str | None, translates: bool
) -> Shape:
    """The largest that is fast enough. By default it has the teacher's layers, if enough of them can stay."""

    def shapes(configs: list[Config], start: str) -> list[Shape]:
        found = [Shape(config, start, cost(teacher) / cost(config)) for config in configs]
        return sorted(found, key=lambda shape: shape.speedup)

    def fast_enough(choices: list[Shape]) -> Shape | None:
        return next((shape for shape in choices if shape.reaches(speedup)), None)

    shallow = shapes(_shallow(teacher, vocab_size), TEACHER)
    depths_by_width = _NARROW_TRANSLATORS if translates else _NARROW
    sizes = [(layers, width) for width, depths in depths_by_width.items() for layers in depths]
    narrow = shapes([_narrow(teacher, vocab_size, *size, translates) for size in sizes], SCRATCH)
    if start is None:
        kept, over_half = fast_enough(shallow), teacher.encoder_layers // 2 + 1
        fewest = over_half if translates else _FEWEST_KEPT
        start = TEACHER if kept and kept.config.encoder_layers >= fewest else SCRATCH
    choices = shallow if start == TEACHER else narrow
    if not choices:
        raise InputError("the teacher has no layer that a student could do without: give --start scratch")
    return fast_enough(choices) or choices[-1]


def _shallow(teacher: Config, vocab_size: int) -> list[Config]:
    """A translator's decoder loses layers first, since it costs the most and gains the least by depth."""
    if teacher.recurrence:
        return []
    depths = []
    for layers in range(1, teacher.encoder_layers + 1):
        for decoder_layers in {1, max(1, layers // 2), max(1, 2 * layers // 3)}:
            depths.append((layers, min(decoder_layers, teacher.decoder_layers)))
    rates: dict[str, Any] = {name: 0.0 for name in vars(teacher) if name.endswith("dropout")}
    return [
        replace(teacher, vocab_size=vocab_size, encoder_layers=layers, decoder_layers=decoder_layers, **rates)
        for layers, decoder_layers in sorted(set(depths) - {(teacher.encoder_layers, teacher.decoder_layers)})
    ]


def _narrow(teacher: Config, vocab_size: int, layers: int, width: int, translates: bool) -> Config:
    return Config(
        vocab_size=vocab_size,
        width=width,
        heads=width // _HEAD_SIZE,
        ffn_width=(2 if translates else 4) * width,
        encoder_layers=layers,
        decoder_layers=max(1, layers // 2) if translates else 0,
        max_length=teacher.max_length,
        segments=0 if translates else 2,
        dropout=0.0,
        activation="gelu",
        norm="pre",
        positions="rotary",
        scale_embeddings=False,
        pooled_norm=teacher.pooled_norm,
    )


def kept_layers(teachers: int, students: int) -> list[int]:
    """The first, the last, and others evenly between. The last gives what the head is used to."""
    return [round(place) for place in np.linspace(0, teachers - 1, students)]


def take_from_teacher(student: Model, teacher: Model, kept_tokens: Array) -> None:
    """Copy the layers that stay, the rows of the tokens that stay, and everything else whole."""
    layers = {
        "encoder": kept_layers(teacher.config.encoder_layers, student.config.encoder_layers),
        "decoder": kept_layers(teacher.config.decoder_layers, student.config.decoder_layers),
    }

    def teachers_block(block: re.Match[str]) -> str:
        return f"{block[1]}.blocks.{layers[block[1]][int(block[2])]}."

    trained = teacher.parameters()
    for name, parameter in student.parameters().items():
        values = trained[_BLOCK.sub(teachers_block, name)].numpy()
        parameter.assign(values[kept_tokens] if name in _OF_EACH_TOKEN else values)


def students_origin(origin: dict[str, Any], config: Config, kept_tokens: Array) -> dict[str, Any]:
    """The settings files of the teacher's checkpoint, as they describe a student with its layers."""
    settings = dict(origin["config.json"])
    if "num_layers" in settings:  # T5's decoder is as deep as its encoder, unless this is said
        settings["num_decoder_layers"] = config.decoder_layers
    for name in _DEPTHS & settings.keys():
        settings[name] = config.encoder_layers
    if "decoder_layers" in settings:
        settings["decoder_layers"] = config.decoder_layers
    if kinds := settings.get("layer_types"):
        settings["layer_types"] = [kinds[i] for i in kept_layers(len(kinds), config.encoder_layers)]
    settings["vocab_size"] = config.vocab_size
    for name, value in settings.items():
        if name.endswith("_token_id") and isinstance(value, int) and value in kept_tokens:
            settings[name] = int(np.searchsorted(kept_tokens, value))

    # The library would add these tokens again, under their old ids.
    tokenizer = dict(origin.get("tokenizer_config.json") or {})
    tokenizer.pop("added_tokens_decoder", None)
    return origin | {"config.json": settings, "tokenizer_config.json": tokenizer}
