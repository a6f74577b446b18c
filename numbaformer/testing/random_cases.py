"""The arguments that Hypothesis draws for each kernel property, after its fixed cases."""

import math
from tempfile import TemporaryDirectory
from typing import Any

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from numbaformer.kernels.protocol import ACTIVATIONS
from numbaformer.testing.arithmetic_properties import OPERAND_KINDS
from numbaformer.testing.strategies import dropout_rates, head_sizes, lengths, magnitudes, sizes
from numbaformer.testing.trial import Case


def _cases(**arguments: st.SearchStrategy[Any]) -> st.SearchStrategy[Case]:
    return st.fixed_dictionaries(arguments)


_SHAPES = st.tuples(sizes(0), sizes())
_MARGINS = st.sampled_from([0, 8, 3])
_WIDE_SHAPES = st.tuples(sizes(0), sizes(1, 600))
_PRODUCT_SHAPES = st.tuples(sizes(0), sizes(), sizes())
_ENCODER_SHAPES = st.tuples(
    st.integers(140, 320), st.sampled_from([256, 384, 512]), st.sampled_from([128, 256])
)
_WEIGHTS = {"updated": st.booleans(), "loaded": st.sampled_from(["", "", "float32", "bfloat16"])}
_FROZEN = st.sampled_from(["", "", "weight", "bias", "weight and bias"])
_EPILOGUES: dict[str, st.SearchStrategy[Any]] = {
    "activation": st.sampled_from(list(ACTIVATIONS)),
    "saved": st.booleans(),
    "slope": st.booleans(),
    "dropout": dropout_rates(),
    "residual": st.booleans(),
    "magnitude": magnitudes(),
}
_WIDEST_SHAPES = st.tuples(sizes(0), sizes(1, 1100))
_LENGTHS, _UNITS = lengths(20, 15), sizes(4, 140)
_RECURRENCES = _cases(lengths=_LENGTHS, units=_UNITS, directions=st.integers(1, 2), magnitude=magnitudes())


@st.composite
def _attention(draw: st.DrawFn, biased: bool = False, dropped: bool = False, cache: bool = False) -> Case:
    queries = draw(lengths(sequences=3))
    if cache and draw(st.booleans()):
        queries = [1] * len(queries)
    case: Case = {
        "queries": queries,
        "head_size": draw(head_sizes()),
        "heads": draw(st.sampled_from([(2, 2), (1, 1), (3, 3), (2, 1), (4, 2), (3, 1)])),
        "causal": draw(st.booleans()),
        "window": draw(st.none() | sizes(1, 70)),
        "margin": draw(st.sampled_from([0, 0, 8, 3])),
        "magnitude": draw(st.sampled_from([1.0, 1.0, 1e-3, 5.0, 60.0])),
        "cache": cache,
    }
    if cache or draw(st.booleans()):
        case["keys"] = [draw(sizes(0, 150)) for _ in queries]
        case["layout"] = draw(st.sampled_from(["paired", "separate"]))
    if biased:
        case["bias"] = draw(st.sampled_from(["shqk", "qk", "sk", "hqk", "k", "q", "kqh", "sh"]))
    if dropped:
        case["dropout"] = draw(st.sampled_from([0.1, 0.5, 0.9]))
    return case


@st.composite
def _int16_attention(draw: st.DrawFn) -> Case:
    case = draw(_attention(cache=True))
    keys = [new + past for new, past in zip(case["queries"], case["keys"], strict=True)]
    kept = {name: case[name] for name in ("queries", "head_size", "heads", "window")}
    return {**kept, "keys": keys, "outlier": draw(st.sampled_from([0.0, 0.0, 30.0, 1000.0]))}


STRATEGIES: dict[str, st.SearchStrategy[Case]] = {
    "memory": _cases(shape=_SHAPES),
    "layer_norm": _cases(
        shape=_WIDEST_SHAPES,
        residual=st.booleans(),
        frozen=_FROZEN,
        magnitude=magnitudes(),
        centre=st.sampled_from([0.0, 0.0, -3.0, 100.0]),
        eps=st.sampled_from([1e-5, 1e-2]),
    ),
    "embed": _cases(shape=_SHAPES, vocabulary=sizes(), positioned=st.booleans(), dropout=dropout_rates()),
    "best_candidates": _cases(
        shape=st.tuples(sizes(0, 40), sizes(1, 1500)),
        count=st.integers(1, 12) | sizes(),
        kind=st.sampled_from(["plain", "ties", "infinite", "nan"]),
        magnitude=st.sampled_from([1.0, 30.0]),
    ),
    "mean_rows": _cases(lengths=lengths(), width=sizes()),
    "copy_rows": _cases(
        shape=_SHAPES, gather=st.booleans(), scatter=st.booleans(), margins=st.tuples(_MARGINS, _MARGINS)
    ),
    "adamw": _cases(
        blocks=sizes(1, 600),
        decayed_share=st.floats(0, 1),
        step=st.integers(1, 10000),
        clip_norm=st.sampled_from([math.inf, 1.0, 100.0]),
        magnitude=magnitudes(),
        fault=st.sampled_from([None, None, None, math.nan, math.inf]),
    ),
    "arithmetic": _cases(shape=_WIDE_SHAPES, kinds=st.tuples(*[st.sampled_from(OPERAND_KINDS)] * 2)),
    "functions": _cases(shape=_WIDE_SHAPES, magnitude=magnitudes()),
    "sums": _cases(shape=_WIDE_SHAPES, centre=st.sampled_from([0.0, -9.0])),
    "softmax_loss": _cases(shape=_WIDE_SHAPES, smoothing=st.sampled_from([0.0, 0.1]), magnitude=magnitudes()),
    "linear": _cases(shape=_PRODUCT_SHAPES, bias=st.booleans(), **_WEIGHTS, **_EPILOGUES),
    "linear_for_encoders": _cases(
        shape=_ENCODER_SHAPES, bias=st.booleans(), updated=st.booleans(), **_EPILOGUES
    ),
    "linear_on_a_grid": _cases(shape=st.tuples(*[sizes()] * 3), extreme=st.booleans()),
    "linear_input_gradient": _cases(shape=_PRODUCT_SHAPES, **_WEIGHTS, **_EPILOGUES),
    "linear_weight_gradient": _cases(
        shape=_PRODUCT_SHAPES, bias=st.booleans(), frozen=_FROZEN, magnitude=magnitudes()
    ),
    "mixed_linear": _cases(
        shape=_PRODUCT_SHAPES,
        values=st.sampled_from(["normal", "normal", "outliers", "parallel"]),
        frozen=_FROZEN,
        loaded=st.sampled_from(["", "", "float32", "bfloat16"]),
        dropout=dropout_rates(),
        magnitude=magnitudes(),
    ),
    "mixed_activation": _cases(shape=_SHAPES, activation=st.sampled_from(list(ACTIVATIONS))),
    "mixed_gradients_unbiased": _cases(small=st.floats(0.05, 0.45)),
    "mixed_cross_entropy": _cases(shape=st.tuples(sizes(), sizes(), sizes(2)), frozen=_FROZEN),
    "elementwise": _cases(shape=_SHAPES, **_EPILOGUES),
    "cross_entropy": _cases(
        shape=st.tuples(sizes(0), sizes(), sizes(1, 700)),
        bias=st.booleans(),
        smoothing=st.sampled_from([0.0, 0.1, 0.9]),
        backward=st.sampled_from([True, True, False]),
        frozen=_FROZEN,
        magnitude=st.sampled_from([1.0, 1e-3, 5.0, 40.0]),
        updated=st.booleans(),
    ),
    "rms_norm": _cases(shape=_WIDEST_SHAPES, residual=st.booleans(), magnitude=magnitudes()),
    "swiglu": _cases(shape=_WIDEST_SHAPES, magnitude=magnitudes()),
    "rotate": _cases(
        rows=sizes(0),
        head_size=sizes(1, 64).map(lambda half: 2 * half),
        heads=st.integers(1, 5),
        unturned=sizes(0, 70),
    ),
    "attention": _attention(),
    "attention_rules": _attention().map(
        lambda case: {**case, "causal": case["causal"] or case["window"] is None}
    ),
    "attention_bias": _attention(biased=True),
    "attention_distances": st.builds(
        lambda case, reach: {**case, "keys": None, "reach": reach}, _attention(), sizes(0, 70)
    ),
    "attention_dropout": _attention(dropped=True) | _attention(dropped=True, biased=True),
    "attention_cache": _attention(cache=True),
    "attention_int16": _int16_attention(),
    "lstm": _RECURRENCES,
    "rnn": _RECURRENCES,
    "recur_resumed": _cases(gates=st.sampled_from([1, 4]), lengths=_LENGTHS, units=_UNITS),
}


def draw_cases(name: str, count: int) -> list[Case]:
    """Kernels run outside Hypothesis, which would report a race as flakiness."""
    cases = []

    @seed(0)
    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(STRATEGIES[name])
    def collect(case: Case) -> None:
        cases.append(case)

    with TemporaryDirectory() as scratch:  # or Hypothesis would leave its caches in the working folder
        set_hypothesis_home_dir(scratch)
        try:
            collect()
        finally:
            set_hypothesis_home_dir(None)
    return cases
