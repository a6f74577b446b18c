"""Spoils the arguments of public calls. Each may work or raise, but no kernel may leave its buffers.

`test_targets.py` runs this with every access checked.
"""

import operator
import warnings

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import numbaformer as nf
from numbaformer import functional, ops

SHAPE = {"width": 8, "heads": 2, "ffn_width": 8, "encoder_layers": 1, "decoder_layers": 1, "max_length": 9}
CONFIG, IDS = nf.Config(vocab_size=11, **SHAPE), [[1, 2, 3], [4, 5]]
PLAIN = [
    None,
    "a",
    -1,
    0,
    1,
    3,
    2**31,
    2**70,
    0.5,
    np.nan,
    True,
    [],
    [[]],
    [0, 7],
    [-1, 0],
    [[11]],
    [[-1], [2]],
]
PLAIN += [[[1.5]], [[2**32 + 1], [1]], [[1] * 30] * 2, [[], []], [[[1]]], [[1], [2], [3]]]
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 5, 8, 24]), max_size=4).map(tuple)
ARRAYS = st.builds(np.ones, SHAPES, st.sampled_from([np.float32, np.float64, np.int64, np.uint8, bool]))


def ones(*shape):
    return np.ones(shape, np.float32)


def weight(*shape):
    return nf.Parameter(ones(*shape))


def step(kind, *labels):
    return lambda *batch: float(nf.Trainer(kind(CONFIG, *labels), nf.AdamW()).step(*batch))


def both_ways(function):
    def call(gradient, *arguments):
        function(*arguments)[1](gradient)

    return call


def decode(first, rows, second):
    model, run = nf.LanguageModel(CONFIG), nf.Decoding()
    model(run.tokens(first))
    run.reorder(rows)
    model(run.tokens(second))


def resume(values, moment, steps, clip_norm, label_smoothing):
    model = nf.LanguageModel(CONFIG)
    trainer = nf.Trainer(model, nf.AdamW(), clip_norm=clip_norm, label_smoothing=label_smoothing)
    spoilt = {"weight.embedding.table": values, "first_moment.embedding.table": moment, "steps": steps}
    trainer.load_state(trainer.state() | spoilt)
    trainer.step(IDS)


def calls(run):
    """Functions with arguments that suit them."""

    def tensor(width):
        return run.tensor([ones(3, width), ones(2, width)])

    def op(function, *names):
        def call(*arguments):
            given = len(arguments) - len(names)
            result = function(*arguments[:given], **dict(zip(names, arguments[given:], strict=True)))
            result.backward() if hasattr(result, "parts") else run.backward(result)

        return call

    def write(prefixes, sources, count, end, beams):
        nf.generate(nf.Seq2Seq(CONFIG), prefixes, sources, max_new_tokens=count, end=end, beams=beams)

    def loss(x, table, bias, targets, class_weights):
        ops.cross_entropy(x, table, bias, run.tokens(targets), class_weights=class_weights).backward()

    def own_op(x, out, gradient):
        run.backward(nf.custom_op(lambda _: out, lambda *_: gradient)(ops.activate(x, "gelu")))

    def recur(x, *weights_and_cell):
        *weights, cell = weights_and_cell
        run.backward(ops.recur(x, [ops.RecurrentWeights(*weights)] * 2, cell=cell))

    x, heads, square, row = ones(3, 8), ones(1, 2, 3, 8), ones(8, 8), ones(8)
    return [
        (step(nf.Seq2Seq), IDS, IDS),
        (step(nf.LanguageModel), IDS, None),
        (step(nf.Classifier, ["a", "b"]), IDS, [0, 1]),
        (step(nf.Tagger, ["a", "b"]), IDS, [[0, 1, -1], [1, 1]]),
        (step(nf.MaskedLanguageModel), IDS, IDS),
        (write, IDS, IDS, 3, 2, 2),
        (decode, IDS, [1, 0], IDS),
        (both_ways(functional.attention), heads, heads, heads, heads, ones(3, 3) > 0, ones(3, 3), True, 2),
        (both_ways(functional.layer_norm), x, x, row, row),
        (both_ways(functional.feed_forward), x, x, square, row, square, row),
        (op(ops.linear, "dropout", "residual"), tensor(8), weight(8, 8), weight(8), 0.1, tensor(8)),
        (op(ops.layer_norm), tensor(8), weight(8), weight(8)),
        (op(ops.rms_norm), tensor(8), weight(8)),
        (op(ops.self_attention, "heads", "key_heads", "window"), tensor(24), 2, 2, 2),
        (op(ops.rotate, "heads"), tensor(24), nf.nn.rotations(9, 4), 4),
        (operator.mul, tensor(8), tensor(1)),
        (operator.truediv, tensor(8), weight(8)),
        (op(ops.rms_norm, "heads"), tensor(8), weight(4), 2),
        (lambda x, start, stop: x[..., start:stop], tensor(8), 2, 5),
        (
            lambda x, table, bucket: ops.self_attention(
                x, heads=2, bias=ops.PositionBias(table, [bucket] * 3)
            ),
            tensor(24),
            weight(3, 2),
            2,
        ),
        (op(ops.cross_attention, "heads"), tensor(8), tensor(8), weight(16, 8), weight(16), 2),
        (op(ops.feed_forward, "residual"), tensor(8), weight(3, 8), weight(3), weight(8, 3), None, tensor(8)),
        (op(ops.concatenate), tensor(8), tensor(3)),
        (op(ops.dropout), tensor(8), 0.5),
        (op(ops.embed_segments), run.tokens([nf.Paired([1, 2, 3], 2)]), weight(2, 8)),
        (loss, tensor(8), weight(11, 8), weight(11), IDS, [1] * 10 + [2]),
        (own_op, tensor(8), ones(5, 3), ones(5, 8)),
        (resume, ones(11, 8), ones(11, 8), [3], 1.0, 0.1),
        (recur, tensor(8), weight(8, 8), weight(8, 2), weight(8), "lstm"),
        (op(ops.add), tensor(8), tensor(8)),
        (op(ops.swiglu), tensor(8)),
        (op(ops.pool), tensor(8), "last"),
        (op(ops.select), tensor(8), ones(5) > 0),
        (op(ops.embed), run.tokens(IDS), weight(11, 8)),
    ]


@settings(
    max_examples=800, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.data())
def misuse(data):
    run = nf.Training()
    function, *arguments = data.draw(st.sampled_from(calls(run)))
    lengths = st.lists(st.sampled_from([0, 2, 3, 30]), min_size=1, max_size=3)
    tensors = st.builds(
        lambda rows, width: run.tensor([ones(n, width) for n in rows]),
        lengths,
        st.sampled_from([1, 3, 8, 24]),
    )
    wrong = st.sampled_from(PLAIN) | ARRAYS | SHAPES.map(lambda shape: weight(*shape)) | tensors
    for place in data.draw(st.lists(st.integers(0, len(arguments) - 1), min_size=1, max_size=2)):
        arguments[place] = data.draw(wrong)
    try:
        function(*arguments)
    except Exception as error:
        if "outside a buffer" in str(error):
            raise


if __name__ == "__main__":
    for index in range(len(calls(nf.Training()))):
        function, *arguments = calls(nf.Training())[index]
        function(*arguments)
    warnings.simplefilter("ignore")
    misuse()
