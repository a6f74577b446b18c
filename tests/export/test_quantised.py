"""Exports in int8 and int4."""

import numpy as np
import onnx
import onnxruntime
import pytest

import numbaformer as nf
from numbaformer.export import ExportError, quantise, to_onnx
from numbaformer.export.rounding import relative_error, rounded
from tests.export.conftest import PAIRS
from tests.export.models import Graph, small
from tests.export.test_deployment import TEXTS, padded
from tests.pretrained.checkpoints import make


def fused(path):
    """The operators that a default session makes of a graph, those in its loops too."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path.with_suffix(".fused")), 3
    onnxruntime.InferenceSession(path, options)

    def kinds(graph):
        for node in graph.node:
            yield node.op_type
            for attribute in node.attribute:
                yield from kinds(attribute.g)

    return set(kinds(onnx.load(options.optimized_model_filepath, "protobuf", load_external_data=False).graph))


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.1), ("int4", 0.3)])
@pytest.mark.parametrize("task", ["translate", "lm", "classify", "tag", "mlm"])
def test_a_default_session_runs_integer_products_which_mostly_agree(
    pipes, task, precision, tolerance, tmp_path
):
    export = to_onnx(pipes[task], tmp_path, **{precision: True})
    assert 1e-4 < export.error < 2 * tolerance
    for path in tmp_path.glob("*.onnx"):
        assert {node.domain for node in onnx.load(path).graph.node} == {""}
        kinds = fused(path)
        assert kinds & {"MatMulIntegerToFloat", "MatMulNBits"}
        assert not kinds & {"MatMulInteger"}
    texts = [text.replace(" ", " [MASK] ", 1) if task == "mlm" else text for text in TEXTS[:-1]]
    options = {"max_new_tokens": 1} if task == "lm" else {}
    found, expected = (
        [each["confidence"] for each in pipe.predict_details(texts, **options)]
        for pipe in (nf.load(tmp_path), pipes[task])
    )
    assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("options", "most"), [({"int8": True, "opset": 18}, 0.27), ({"int4": True}, 0.25)])
def test_tables_are_quantised_too(tied, options, most, tmp_path):
    model = nf.LanguageModel(
        small(vocab_size=4000, width=128, ffn_width=1024, tie_embeddings=tied, max_length=80)
    )
    export = to_onnx(model, tmp_path, **options)
    size = 4 * sum(each.size for each in model.parameters().values())
    assert (tmp_path / "model.onnx").stat().st_size < most * size
    assert export.error < 0.3


def test_with_no_calibration_each_token_has_its_own_scale(tmp_path):
    layer = nf.nn.Linear(64, 8, np.random.default_rng(0))
    layer.weight.assign(np.ones((8, 64)))
    to_onnx(layer, tmp_path, int8=True, input_width=64)
    rows = np.float32([0.01, 100])[:, None, None] * np.ones((2, 3, 64), np.float32)
    found = Graph(tmp_path / "model.onnx")(inputs_embeds=rows, attention_mask=np.ones((2, 3), np.int64))
    assert found["last_hidden_state"][:, 0, 0] == pytest.approx([0.64, 6400], rel=1e-3)


def test_integer_weights_are_too_small_to_overflow_avx2s_sums(pipes, tmp_path):
    to_onnx(pipes["classify"], tmp_path, int8=True)
    graph = onnx.load(tmp_path / "model.onnx").graph
    made_from = {node.output[0]: node.input[0] for node in graph.node}
    names = {made_from[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger"}
    assert {
        abs(onnx.numpy_helper.to_array(each)).max() for each in graph.initializer if each.name in names
    } == {64}


@pytest.mark.parametrize(
    "options", [{"int8": True, "opset": 18}, {"int8": True, "opset": 23}, {"int4": True}]
)
def test_an_encoders_result_is_the_same_alone_and_in_a_padded_batch(options, tmp_path):
    make(tmp_path / "in", "Bert", "Model")
    pipe = nf.load(tmp_path / "in")
    to_onnx(pipe, tmp_path / "out", **options)
    graph, rows = (
        Graph(tmp_path / "out/model.onnx"),
        pipe.tokenizer.encode_batch([text for text, _ in PAIRS[:100]]),
    )

    def embed(rows):
        feeds = padded(rows)
        return graph(**feeds, token_type_ids=0 * feeds["input_ids"])["sentence_embedding"]

    np.testing.assert_allclose(embed(rows), [embed([row])[0] for row in rows], atol=1e-5)
    assert onnx.load(tmp_path / "out/model.onnx").opset_import[0].version == options.get("opset", 21)


def test_a_feature_far_larger_than_the_others_costs_little(tmp_path):
    """With one scale for all of a token's features, the others would round to zero."""
    make(tmp_path / "in", "Bert", "Model", intermediate_size=96)
    pipe = nf.load(tmp_path / "in")
    block = pipe.model.encoder.blocks[0].feed_forward
    up, bias, down = block.expand.weight.numpy(), block.expand.bias.numpy(), block.contract.weight.numpy()
    bias[3], down[:, 3] = 500, down[:, 3] / 500
    up[3] *= 100
    for parameter, values in (
        (block.expand.weight, up),
        (block.expand.bias, bias),
        (block.contract.weight, down),
    ):
        parameter.assign(values)
    to_onnx(pipe, tmp_path / "out", int8=True)
    found, expected = (
        np.concatenate(each.embed(TEXTS, per_token=True)) for each in (nf.load(tmp_path / "out"), pipe)
    )
    assert relative_error(found, expected) < 0.1


def test_a_quantised_graph_that_has_lost_the_model_leaves_no_folder(pipes, tmp_path, monkeypatch):
    monkeypatch.setattr(quantise, "rounded", lambda values, *rest: rounded(values[::-1], *rest))
    with pytest.raises(ExportError, match="hardly resemble"):
        to_onnx(pipes["lm"], tmp_path / "out", int8=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("limit", "block", "error"), [(127, None, 0.01), (127, 64, 0.01), (7, 32, 0.1)])
def test_rounding_takes_a_part_of_a_block_and_rows_of_zeros(limit, block, error):
    values = np.random.default_rng(0).normal(size=(1500, 100)).astype(np.float32)
    values[7] = 0
    found = rounded(values, limit, block)
    assert error / 4 < relative_error(found.values(), values) < error
    assert -limit - 1 <= found.levels.min() < found.levels.max() == limit
    assert not found.values()[7].any()
