"""Times the example's mixture of experts beside a built-in model: `python -m bench.races.own_model`."""

import statistics
import time

import numbaformer as nf
from bench import sides
from examples.mixture_of_experts import build
from numbaformer.tasks.lm import CausalLM

TOKENS = 60


def seconds(model: nf.Model) -> float:
    start = time.perf_counter()
    nf.generate(model, [[1, 2, 3]], max_new_tokens=TOKENS)
    return time.perf_counter() - start


if __name__ == "__main__":
    sides.print_row("Preset", "Built in, tokens a second", "Mixture of experts", "Speed", heading=True)
    for name in ("tiny", "small", "base"):
        preset = CausalLM.presets[name]._asdict()
        shape = {key: preset[key] for key in preset.keys() & nf.Config.__dataclass_fields__.keys()}
        config = nf.Config(**shape | {"decoder_layers": preset["layers"]})
        models = nf.LanguageModel(config), build(config)
        _, *rounds = ([seconds(model) for model in models] for _ in range(16))
        rates = (f"{TOKENS / statistics.median(side):,.0f}" for side in zip(*rounds, strict=True))
        sides.print_row(name, *rates, f"{statistics.median(usual / own for usual, own in rounds):.2f}×")
