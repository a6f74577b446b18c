"""Low estimates of the memory that a model needs, made before any of it is taken."""

from numpy.random import Generator

from numbaformer.core.module import UNFILLED, Module
from numbaformer.errors import InputError
from numbaformer.kernels import QUANTISED
from numbaformer.machine import check_fits, memory_size
from numbaformer.nn import Config
from numbaformer.nn.config import GATED
from numbaformer.ops.recur import count_gates

BITS = {"float32": 32, "bfloat16": 16, "int8": 8, "int4": 4}  # of a weight


def weight_bytes(config: Config, layers: int) -> int:
    """Of a model with this many blocks in all."""
    matrices = 3 if config.activation in GATED else 2
    block = config.width * (2 * config.width + 2 * config.key_width + matrices * config.ffn_width)
    if config.recurrence:  # as if it read both ways, with half the units for each
        gates, units = count_gates(config.recurrence), config.ffn_width
        block = gates * units * (config.width + units // 2) + units * config.width
    return 4 * ((config.input_width or config.vocab_size) * config.width + layers * block)


def check_weights(config: Config, layers: int, bits: int = 32) -> None:
    """At so many `bits` a weight."""
    features = {"rotary": config.head_size, "none": 0, "relative": 0}.get(config.positions, config.width)
    weights, positions = weight_bytes(config, layers) // 4, 4 * config.max_length * features
    # Half of the memory allows for the estimate being low.
    fitting = (name for name in QUANTISED if 2 * (weights * BITS[name] // 8 + positions) < memory_size())
    check_fits(
        f"a model of {layers:,} layers of width {config.width:,}, with {config.vocab_size:,} tokens and "
        f"{config.max_length:,} positions,",
        weights * bits // 8 + positions,
        "use a smaller one" + next((f", or to predict, --precision {name}" for name in fitting), ""),
    )


def check_new_model(config: Config, layers: int, seed: int | Generator) -> None:
    """Weights that are about to be loaded take no memory yet, and may come quantised."""
    check_weights(config, layers, BITS["int4"] if seed is UNFILLED else 32)


def check_stored_size(config: Config, layers: int, stored: int) -> None:
    """Refuse a configuration that asks for far more weights than its file has `stored`."""
    if (wanted := weight_bytes(config, layers) // 4) > max(2 * stored, 1 << 22):
        raise InputError(f"config.json describes over {wanted:,} weights, but the files hold {stored:,}")


def check_search(config: Config, rows: int, tokens: int) -> None:
    """For the logits of `rows` sequences, and a cache of `tokens` tokens."""
    state = config.ffn_width if config.recurrence else 2 * config.key_width
    size = 4 * (rows * config.vocab_size + tokens * config.decoder_layers * state)
    check_fits(f"searching {rows:,} sequences at once", size, "use fewer beams, texts or new tokens")


def token_bytes(config: Config) -> int:
    """What training keeps of each token for the backward pass: the inputs of a block's norms and GEMMs."""
    hidden = config.ffn_width * (3 if config.activation in GATED else 1)
    layers = config.encoder_layers + config.decoder_layers
    return 4 * layers * (5 * config.width + 2 * config.key_width + hidden)


def inference_token_bytes(config: Config) -> int:
    """A token's keys and values, twice since the KV cache moves as it grows, and one block's activations."""
    return 4 * (4 * config.decoder_layers * config.key_width + 8 * config.width + 4 * config.ffn_width)


def tape_bytes(model: Module) -> int:
    """What training keeps of each token: every matrix's input, and a part for the ops between them."""
    shapes = [each.shape for each in model.parameters().values() if each.trainable and len(each.shape) == 2]
    return 4 * sum(inputs + min(inputs, outputs) // 2 for outputs, inputs in shapes)
