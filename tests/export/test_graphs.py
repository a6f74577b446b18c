"""Graphs give the native results, and follow Hugging Face's conventions."""

import inspect
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import numbaformer as nf
from numbaformer import nn, ops
from numbaformer.core.op import ONNX_RULES
from numbaformer.export import storage, to_onnx
from numbaformer.testing import strategies
from tests.export.models import Graph, assert_close, carried, shaken, small, unpadded

opsets = st.sampled_from([18, 23])
seeded = settings(
    max_examples=16, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def configs(draw):
    heads, key_heads = draw(st.sampled_from([(2, None), (1, None), (4, 2), (3, 1)]))
    return small(
        width=heads * (head_size := draw(st.integers(5, 12))),
        heads=heads,
        key_heads=key_heads,
        ffn_width=draw(strategies.sizes(1, 40)),
        encoder_layers=draw(st.sampled_from([2, 1, 0])),
        decoder_layers=draw(st.integers(1, 2)),
        activation=draw(strategies.activations() | st.just("swiglu")),
        max_length=draw(st.sampled_from([100, 12])),
        norm=draw(st.sampled_from(["post", "pre"])),
        positions=draw(st.sampled_from(["rotary", "sinusoidal", "learned"][head_size % 2 :])),
        rms_norm=draw(st.booleans()),
        bias=draw(st.booleans()),
        embedding_norm=draw(st.booleans()),
        pooler=draw(st.sampled_from([None, "tanh", "relu"])),
        window=draw(st.none() | st.integers(1, 6)),
        tie_embeddings=draw(st.booleans()),
        pooling=draw(st.sampled_from(["mean", "first", "last"])),
    )


@st.composite
def batches(draw):
    """Ids and a mask with padding anywhere. Padded places hold ids that no table has."""
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    mask = random.random((draw(st.integers(1, 5)), draw(st.integers(2, 12)))) < 0.7
    return np.where(mask, random.integers(23, size=mask.shape), -100), mask.astype(np.int64)


def export(model, folder, **options):
    files = to_onnx(shaken(model), folder, tolerance=1e-4, **options).files
    return [Graph(f"{folder}/{name}") for name in files if name.endswith(".onnx")]


@seeded
@given(configs(), batches(), opsets)
def test_a_classifier_equals_the_native_one(config, batch, opset):
    model, (ids, mask) = nf.Classifier(config, ["a", "b", "c"]), batch
    with TemporaryDirectory() as folder:
        (graph,) = export(model, folder, opset=opset)
    found = graph(input_ids=ids, attention_mask=mask)["logits"]
    assert_close(found, model(nf.Run().tokens(unpadded(ids, mask))))


def test_an_encoder_is_one_file_that_stores_each_weight_once(tmp_path):
    model = nf.Classifier(small(positions="learned"), ["a", "b"])
    export(model, tmp_path / "out")
    graph = onnx.load(tmp_path / "out" / "model.onnx").graph
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["config.json", "model.onnx"]
    stored = sum(np.prod(each.dims) for each in graph.initializer if each.name.startswith("model."))
    assert stored <= sum(each.size for each in model.parameters().values())


def test_a_projection_that_attention_takes_apart_is_still_there_for_other_ops(tmp_path):
    class Reusing(nf.Module):
        def __init__(self):
            rng = np.random.default_rng(0)
            self.fused, self.back = nn.Linear(8, 24, rng), nn.Linear(24, 8, rng)

        def __call__(self, x):
            qkv = self.fused(x)
            return ops.linear(qkv, self.back.weight, residual=ops.self_attention(qkv, heads=2))

    model, x = Reusing(), np.random.default_rng(1).normal(size=(1, 5, 8)).astype(np.float32)
    (graph,) = export(model, tmp_path / "out", input_width=8)
    found = graph(inputs_embeds=x, attention_mask=np.ones((1, 5), np.int64))["last_hidden_state"]
    assert_close(found[0], model(nf.Run().tensor(x)))


@seeded
@given(configs(), batches(), opsets)
def test_a_language_model_fed_in_two_pieces_equals_the_native_one(config, batch, opset):
    model, (ids, mask) = nf.LanguageModel(config), batch
    with TemporaryDirectory() as folder:
        (graph,) = export(model, folder, opset=opset)
    cut = ids.shape[1] // 2
    first = graph(input_ids=ids[:, :cut], attention_mask=mask[:, :cut], **graph.past(len(ids)))
    second = graph(input_ids=ids[:, cut:], attention_mask=mask, **carried(first))
    found = np.concatenate([first["logits"], second["logits"]], axis=1)
    assert np.isfinite(found).all()
    assert_close(found[mask == 1], model(nf.Run().tokens(unpadded(ids, mask))))


def translate(model, folder, sources, mask, targets, dummy_past=0, opset=18):
    """The logits of every target token, one step at a time, beside the native ones from one pass."""
    decoder, encoder = export(model, folder, opset=opset)
    memory = encoder(input_ids=sources, attention_mask=mask)["last_hidden_state"]
    past, found = decoder.past(len(targets), dummy_past), []
    for step in range(targets.shape[1]):
        outputs = decoder(
            input_ids=targets[:, step : step + 1],
            encoder_hidden_states=memory if step == 0 else np.full_like(memory, np.nan),  # read only once
            encoder_attention_mask=mask,
            use_cache_branch=[step > 0],
            **past,
        )
        past = carried(outputs)
        found.append(outputs["logits"])
    run = nf.Run()
    native = model(run.tokens(unpadded(sources, mask)), run.tokens(targets))
    return np.concatenate(found, axis=1).reshape(targets.size, -1), native


@seeded
@given(configs(), batches(), st.integers(0, 1), opsets)
def test_a_translator_equals_the_native_one_whatever_its_first_past_holds(config, batch, dummy_past, opset):
    targets = np.random.default_rng(0).integers(23, size=(len(batch[0]), 8))
    with TemporaryDirectory() as folder:
        assert_close(*translate(nf.Seq2Seq(config), folder, *batch, targets, dummy_past, opset))


def test_the_whole_of_a_long_translation_equals_the_native_one(tmp_path):
    sources, targets = np.random.default_rng(0).integers(23, size=(2, 2, 300))
    assert_close(*translate(nf.Seq2Seq(small()), tmp_path, sources, np.ones_like(sources), targets))


def test_holes_left_padding_and_an_empty_row_change_nothing(tmp_path):
    model = nf.LanguageModel(small(window=2))
    (graph,) = export(model, tmp_path)
    ids = [[9, 9, 4, 9, 5, 6], [9, 9, 9, 4, 5, 6], [9] * 6]
    mask = np.array([[0, 0, 1, 0, 1, 1], [0, 0, 0, 1, 1, 1], [0] * 6])
    logits = graph(input_ids=ids, attention_mask=mask, **graph.past(3))["logits"]
    assert np.isfinite(logits).all()
    assert_close(logits[mask == 1], model(nf.Run().tokens([[4, 5, 6]] * 2)))


def test_inputs_and_outputs_have_hugging_faces_names_and_order(tmp_path):
    decoder, encoder = export(nf.Seq2Seq(small(heads=4, key_heads=2)), tmp_path / "translator")
    (writer,) = export(nf.LanguageModel(small()), tmp_path / "writer")
    own = [f"{layer}.{kind}" for layer in "01" for kind in ("key", "value")]
    both = [
        f"{n}.{side}.{kind}" for n in "01" for side in ("decoder", "encoder") for kind in ("key", "value")
    ]
    assert [*encoder.inputs, *encoder.outputs] == ["input_ids", "attention_mask", "last_hidden_state"]
    assert list(writer.inputs) == ["input_ids", "attention_mask", *(f"past_key_values.{n}" for n in own)]
    assert list(writer.outputs) == ["logits", *(f"present.{name}" for name in own)]
    assert list(decoder.inputs) == [
        *("input_ids", "encoder_hidden_states", "encoder_attention_mask"),
        *(f"past_key_values.{name}" for name in both),
        "use_cache_branch",
    ]
    assert list(decoder.outputs) == ["logits", *(f"present.{name}" for name in both)]
    assert decoder.inputs["past_key_values.1.decoder.key"] == ["batch_size", 2, "past_sequence_length", 4]
    assert {shape[0] for graph in (encoder, writer) for shape in graph.inputs.values()} == {"batch_size"}


@pytest.mark.parametrize(("opset", "ir_version"), [(18, 8), (21, 10), (23, 11)])
def test_graphs_are_standard_onnx_at_the_opset_asked_for(tmp_path, opset, ir_version):
    to_onnx(nf.Seq2Seq(small(activation="gelu")), tmp_path, opset)
    for name in ("encoder_model.onnx", "decoder_model_merged.onnx"):
        model = onnx.load(tmp_path / name)
        onnx.checker.check_model(model, full_check=True)
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
        assert model.ir_version == ir_version


@pytest.mark.parametrize("kind", [nf.Seq2Seq, nf.LanguageModel])
def test_a_tied_table_is_stored_once(tmp_path, kind):
    model = kind(small(vocab_size=20000))
    size = sum((tmp_path / name).stat().st_size for name in to_onnx(model, tmp_path).files)
    assert 1 < size / (4 * model.embedding.table.size) < 1.1


@pytest.mark.parametrize(("options", "size"), [({}, 4), ({"int8": True}, 1)])
def test_weights_beyond_the_protobuf_limit_become_external_data(tmp_path, monkeypatch, options, size):
    monkeypatch.setattr(storage, "INLINE_LIMIT", 50_000)
    model = nf.Classifier(small(vocab_size=5000), ["a", "b"])
    assert to_onnx(model, tmp_path, **options).error < 0.1
    assert (tmp_path / "model.onnx").stat().st_size < 50_000
    assert (tmp_path / "model.onnx_data").stat().st_size > size * model.embedding.table.size


def test_a_batch_of_only_padding_runs_and_a_text_of_nan_spoils_no_other(tmp_path):
    model = nf.Classifier(small(vocab_size=0, input_width=3), ["a", "b"])
    (graph,) = export(model, tmp_path)
    rows = np.ones((3, 4, 3), np.float32)
    assert np.isfinite(graph(inputs_embeds=rows, attention_mask=np.zeros((3, 4), int))["logits"]).all()
    rows[0] = rows[2] = np.nan
    found = graph(inputs_embeds=rows, attention_mask=[[1, 1, 1, 1], [0, 1, 1, 0], [1, 1, 1, 0]])["logits"]
    assert_close(found[1:2], model(nf.Run().tensor([rows[1, :2]])))


def test_layer_norm_keeps_small_differences_between_large_values(tmp_path):
    to_onnx(nn.LayerNorm(4), tmp_path, input_width=4)
    rows = np.float32([[[40000, 40001, 40002, 40003], [1234] * 4]])
    (found,) = Graph(tmp_path / "model.onnx")(inputs_embeds=rows, attention_mask=[[1, 1]])[
        "last_hidden_state"
    ]
    np.testing.assert_allclose(found, [[-1.342, -0.447, 0.447, 1.342], [0] * 4], atol=1e-3)


def test_every_op_has_a_rule_with_its_own_arguments():
    composed, without_a_graph = {"l2_normalise", "mean"}, {"total", "select", "scatter"}
    without_a_graph |= {"cross_entropy", "sampled_cross_entropy"}  # losses, which only training uses
    without_a_graph |= {"binary_cross_entropy", "squared_error", "contrastive"}
    without_a_graph |= {"soft_cross_entropy", "position_cross_entropy"}
    for name in (
        set(ops.__all__) - {"custom_op", "RecurrentWeights", "PositionBias"} - composed - without_a_graph
    ):
        op = inspect.unwrap(getattr(ops, name))
        own, rule = (list(inspect.signature(f).parameters.values()) for f in (op, ONNX_RULES[op]))
        assert [(p.name, p.kind, p.default) for p in own] == [(p.name, p.kind, p.default) for p in rule[1:]]


def test_a_module_of_the_ops_that_no_built_in_model_uses_exports(tmp_path):
    scaled = nf.custom_op(
        lambda x, y, gain, shift: np.hstack([x * gain, y + shift]),
        backward=None,
        onnx=lambda g, x, y, gain, shift: g.node(
            "Concat", g.node("Mul", x, gain), g.node("Add", y, shift), axis=-1
        ),
    )

    class Mixed(nf.Module):
        def __init__(self):
            random = np.random.default_rng(0)
            self.table, self.gain = nf.Parameter(random.normal(size=(23, 16))), nf.Parameter(np.ones(16))
            self.cross = nn.CrossAttention(small(key_heads=1), random)

        def __call__(self, tokens):
            x = ops.embed(tokens, table=self.table)
            x = ops.add(ops.dropout(x, 0.5), ops.activate(x, "gelu_tanh"))
            first = ops.pool(x, "first")
            summary = self.cross(first, ops.add(x, self.cross(x, first)))
            return ops.concatenate(first, scaled(summary, ops.pool(x, "last"), self.gain, 0.5))

    model = Mixed()
    (graph,) = export(model, tmp_path)
    found = graph(input_ids=[[1, 2, 3], [0, 4, 0]], attention_mask=[[1, 1, 1], [0, 1, 0]])["logits"]
    assert graph.outputs == {"logits": ["batch_size", 48]}
    assert_close(found, model(nf.Run().tokens([[1, 2, 3], [4]])))
