"""The recurrent op beside PyTorch's, and the models that are made of it."""

import json

import numpy as np
import pytest

import numbaformer as nf
from numbaformer import ops
from numbaformer.tasks.translate import Translate
from numbaformer.testing import check_gradients
from numbaformer.text.demo_sentences import sentence_pairs

CELLS = ["lstm", "rnn"]
SOURCES, TARGETS = [[3, 4, 5, 6, 7], [], [8, 2]], [[1, 9, 4], [1, 2], [1, 5, 5, 6, 2]]


def small(cell, **changes):
    sizes = {
        "vocab_size": 11,
        "width": 10,
        "heads": 2,
        "ffn_width": 7,
        "encoder_layers": 2,
        "decoder_layers": 2,
    }
    return nf.Config(**{**sizes, "recurrence": cell, **changes})


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("cell", CELLS)
def test_states_and_gradients_equal_pytorchs(cell, bidirectional):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    layer = nf.nn.Recurrent(5, 19, rng, cell, bidirectional)
    peer = getattr(torch.nn, cell.upper())(5, 19, bidirectional=bidirectional)
    pairs = [
        (own, getattr(peer, f"{name}_l0{suffix}"))
        for weights, suffix in zip(layer.directions, ("", "_reverse"), strict=False)
        for own, name in zip(weights, ("weight_ih", "weight_hh", "bias_ih"), strict=True)
    ]
    for theirs in peer.parameters():
        theirs.data.zero_()  # its second bias stays so
    for own, theirs in pairs:
        theirs.data = torch.from_numpy(own.numpy())

    sequences, run = [rng.standard_normal((n, 5), np.float32) for n in (4, 0, 13, 1, 7)], nf.Training()
    out = layer(x := run.tensor(sequences))
    run.backward(out, dout := rng.standard_normal(out.data.shape, np.float32))
    inputs = [torch.from_numpy(each).requires_grad_() for each in sequences if len(each)]
    expected = torch.cat([peer(each)[0] for each in inputs])
    expected.backward(torch.from_numpy(dout))
    np.testing.assert_allclose(out.numpy(), expected.detach(), atol=1e-5)
    np.testing.assert_allclose(x.grad(), torch.cat([each.grad for each in inputs]), atol=1e-5)
    for own, theirs in pairs:
        np.testing.assert_allclose(own.gradient(), theirs.grad, atol=1e-4)


@pytest.mark.parametrize(("cell", "norm"), [("lstm", "pre"), ("rnn", "post")])
def test_a_translators_gradients_match_finite_differences(cell, norm):
    model = nf.Seq2Seq(small(cell, norm=norm, activation="gelu"))
    check_gradients(model, SOURCES, TARGETS, module=model)


@pytest.mark.parametrize("cell", CELLS)
def test_decoding_in_pieces_and_reordered_equals_a_full_pass(cell):
    model, run, rng = nf.Seq2Seq(small(cell)), nf.Decoding(), np.random.default_rng(0)
    sources, written, memory = SOURCES, [[], [], []], model.encode(nf.Run().tokens(SOURCES))
    for lengths, rows in [
        ((3, 0, 1), [2, 0, 0, 1]),
        ((1, 0, 5, 2), [1, 3, 2]),
        ((1, 1, 30), [2]),
        ((1,), [0]),
    ]:
        ceil_div = [rng.integers(11, size=n).tolist() for n in lengths]
        written = [old + new for old, new in zip(written, ceil_div, strict=True)]
        found, plain = model.logits(model.decode(run.tokens(ceil_div), memory)).sequences(), nf.Run()
        for new, whole in zip(
            found, model(plain.tokens(sources), plain.tokens(written)).sequences(), strict=True
        ):
            np.testing.assert_allclose(new, whole[len(whole) - len(new) :], atol=1e-5)
        run.reorder(rows)
        sources, written = [sources[row] for row in rows], [written[row] for row in rows]


def test_an_encoder_reads_both_ways():
    model = nf.Tagger(small("lstm"), ["a", "b"])
    one, other = model(nf.Run().tokens([[1, 2, 3], [1, 2, 4]])).sequences()
    assert not np.allclose(one[0], other[0])


def test_int8_stays_close_to_float32():
    model = nf.LanguageModel(small("lstm"))
    exact, rounded = (model(nf.Run(precision=each).tokens(TARGETS)).numpy() for each in ("float32", "int8"))
    assert 0 < abs(exact - rounded).max() < 0.1


def test_an_lstm_starts_with_its_forget_gate_open():
    (weights,) = nf.nn.Recurrent(3, 2, np.random.default_rng(0)).directions
    assert weights.bias.numpy().tolist() == [0, 0, 1, 1, 0, 0, 0, 0]


def test_weights_that_do_not_fit_are_refused():
    rng, x = np.random.default_rng(0), nf.Run().tensor([np.ones((2, 3))])
    (fitting,), (narrow,), (wide,) = (
        nf.nn.Recurrent(*size, rng).directions for size in ((3, 4), (2, 4), (3, 5))
    )
    for directions, cell, message in [
        ([fitting], "gru", "one of lstm, rnn, not 'gru'"),
        ([fitting], "rnn", r"state's weight has shape \(16, 4\)"),
        ([narrow], "lstm", "input's weight has shape"),
        ([fitting, wide], "lstm", "state's weight has shape"),
        ([fitting._replace(bias=wide.bias)], "lstm", "bias has shape"),
        ([fitting] * 3, "lstm", "one or two"),
        (fitting, "lstm", "one or two"),
    ]:
        with pytest.raises(nf.InputError, match=message):
            ops.recur(x, directions, cell=cell)
    with pytest.raises(nf.InputError, match="only a one-way recurrence"):
        ops.recur(nf.Decoding().tensor([np.ones((2, 3))]), [fitting, fitting])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recurrence": "gru"}, "recurrence must be one of lstm, rnn"),
        ({"recurrence": "lstm", "positions": "rotary"}, "takes no rotary positions"),
        ({"recurrence": "rnn", "window": 3}, "no self-attention"),
        ({"positions": "none"}, "a Transformer needs positions"),
    ],
)
def test_settings_that_mean_nothing_to_the_model_are_refused(settings, message):
    with pytest.raises(nf.InputError, match=message):
        nf.Config(vocab_size=10, **settings)


@pytest.mark.parametrize("cell", CELLS)
def test_the_translators_are_about_as_large_as_tiny(cell):
    def size(name):
        preset = Translate.presets[name]
        shape = {key: getattr(preset, key) for key in ("vocab_size", "width", "heads", "ffn_width", "norm")}
        config = nf.Config(
            **shape, encoder_layers=preset.layers, decoder_layers=preset.layers, **preset.config
        )
        return sum(parameter.size for parameter in nf.Seq2Seq(config).parameters().values())

    assert size(cell) == pytest.approx(size("tiny"), rel=0.04)


@pytest.mark.parametrize(
    ("task", "cell"), [("translate", "lstm"), ("lm", "rnn"), ("classify", "rnn"), ("tag", "lstm")]
)
def test_each_tasks_preset_learns_and_reopens(task, cell, tmp_path):
    pairs = sentence_pairs()[::40]
    rows = {
        "translate": pairs,
        "lm": [pair[:1] for pair in pairs],
        "classify": [(text, "question" if "?" in text else "statement") for text, _ in pairs],
        "tag": [(text.split(), ["B-first"] + ["O"] * text.count(" ")) for text, _ in pairs],
    }[task]
    shape = {"width": 32, "ffn_width": 32, "max_length": 24, "steps": 80, "lr": 0.01}
    pipe = nf.train(task, rows, out=tmp_path / "run", preset=cell, progress=False, **shape)
    history = (tmp_path / "run" / "history.jsonl").read_text().splitlines()
    first, last = (json.loads(history[i])["loss"] for i in (0, -1))
    assert last < first / 2
    reopened = nf.load(tmp_path / "run")
    assert reopened.model.config.recurrence == cell
    assert reopened.predict([pairs[0][0]]) == pipe.predict([pairs[0][0]])
