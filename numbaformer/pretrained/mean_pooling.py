"""BERT's sequence classifiers read only the first token, so a mean takes one more block to compute.

That block's queries and keys are 0, which makes its attention uniform: every token receives the mean. The
values are so much larger than the residual that only they reach the LayerNorm, which then normalises the
mean just as our own pooling does.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from numbaformer.core.module import UNFILLED
from numbaformer.models.encoder import SequencePredictor
from numbaformer.pretrained.family import Family

_GAIN = 1e3  # twice over, yet no activation leaves float16's range
_SMALL = 1e-3  # where tanh is the identity, to float32's precision
_DEPTHS = "num_hidden_layers", "n_layers"


def with_averaging_block(
    family: Family, model: SequencePredictor
) -> tuple[SequencePredictor, dict[str, Any]]:
    own, depth, width = family.read_config(), model.config.encoder_layers, model.config.width
    config = replace(own, encoder_layers=depth + 1)
    twin = SequencePredictor(config, model.head.weight.shape[0], UNFILLED, family)
    weights, identity = twin.weights() | model.weights(), np.eye(width)
    last, added = (f"encoder.blocks.{number}." for number in (depth - 1, depth))

    for name in ("weight", "bias"):
        weights[f"{last}feed_forward_norm.{name}"] /= _GAIN
    weights[f"{added}attention.query_key_value.weight"][2 * width :] = _GAIN * identity
    weights[f"{added}attention.output.weight"][:] = _GAIN * identity
    weights[f"{added}feed_forward_norm.weight"] *= np.sqrt(1 + config.norm_eps)

    # The pooler must pass its input on. No normalised feature is below -sqrt(width), so ReLU can too.
    scale, offset = (_SMALL, 0.0) if config.pooler == "tanh" else (1.0, np.sqrt(width))
    weights["pooler.weight"][:], weights["pooler.bias"][:] = scale * identity, offset
    weights["head.bias"] -= offset * weights["head.weight"].sum(1, dtype=float)
    weights["head.weight"] /= scale
    twin.load_weights(weights)
    return twin, {name: depth + 1 for name in _DEPTHS if family.settings.get(name, name == _DEPTHS[0])}
