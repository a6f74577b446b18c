"""Times generation on a GPU, beside transformers if it is installed: `python -m bench.races.gpu_generation`.

The model has SmolLM2-135M's shape and random weights. Both sides sample from the 50 likeliest tokens.
"""

import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

import numbaformer as nf
from bench import sides

VOCABULARY, WIDTH, FFN_WIDTH, LAYERS, HEADS, KEY_HEADS = 49152, 576, 1536, 30, 9, 3
PROMPT, NEW_TOKENS, TOP_K, ROWS = 32, 64, 50, (1, 32)


def ours(precision: str) -> Callable[[Any], Any]:
    shape = {"width": WIDTH, "ffn_width": FFN_WIDTH, "heads": HEADS, "key_heads": KEY_HEADS}
    llama = {"activation": "swiglu", "norm": "pre", "rms_norm": True, "positions": "rotary", "bias": False}
    config = nf.Config(vocab_size=VOCABULARY, encoder_layers=0, decoder_layers=LAYERS, **shape, **llama)
    model = nf.LanguageModel(config).to("cuda")
    options = {"max_new_tokens": NEW_TOKENS, "precision": precision, "temperature": 1.0, "top_k": TOP_K}
    return lambda prompts: nf.generate(model, prompts.tolist(), **options)


def theirs(precision: str) -> Callable[[Any], Any]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": WIDTH, "intermediate_size": FFN_WIDTH, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    config = LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, eos_token_id=None, **shape, **heads)
    with torch.device("cuda"):
        model = (
            LlamaForCausalLM(config).to(torch.bfloat16 if precision == "bfloat16" else torch.float32).eval()
        )
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": True, "top_k": TOP_K}
    return lambda prompts: model.generate(torch.from_numpy(prompts).cuda(), **options)[:, PROMPT:].tolist()


def tokens_a_second(generate: Callable[[Any], Any], prompts: Any) -> float:
    start = time.perf_counter()
    return sum(map(len, generate(prompts))) / (time.perf_counter() - start)


def main() -> None:
    parser = sides.parser(__doc__)
    parser.set_defaults(device="cuda", rounds=3)
    options, results = parser.parse_args(), []
    racers = {"numbaformer": ours(options.precision)}
    if find_spec("transformers"):
        racers["transformers"] = theirs(options.precision)
    sides.print_row("Rows", *(f"{name}, tokens a second" for name in racers), heading=True)
    for rows in ROWS:
        prompts = np.random.default_rng(0).integers(VOCABULARY, size=(rows, PROMPT))
        rounds = [
            [tokens_a_second(each, prompts) for each in racers.values()] for _ in range(1 + options.rounds)
        ]
        rates = [round(statistics.median(side)) for side in zip(*rounds[1:], strict=True)]
        results.append({"rows": rows, **dict(zip(racers, rates, strict=True))})
        sides.print_row(rows, *rates)
        sides.save(options, results)


if __name__ == "__main__":
    main()
