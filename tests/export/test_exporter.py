"""What `to_onnx` writes, and that a failure is one error and no folder."""

import json

import numpy as np
import pytest

import numbaformer as nf
from numbaformer import nn, ops
from numbaformer.core.op import op
from numbaformer.export import ExportError, to_onnx
from tests.export.models import small


class Embedded(nf.Module):
    """Token vectors, then `rest`."""

    def __init__(self, rest):
        self.embedding, self.rest = nn.Embedding(small(), np.random.default_rng(0)), rest

    def __call__(self, tokens):
        return self.rest(self.embedding(tokens))


@op
def unruled(x):
    return x


def sine(rule):
    return nf.custom_op(np.sin, None, rule)


def test_a_bare_model_gets_a_graph_and_a_description(tmp_path, device):
    model = nf.Classifier(small(), ["否", "是"]).to(device)
    result = to_onnx(model, tmp_path / "new" / "out")
    assert (
        result.files == sorted(path.name for path in result.folder.iterdir()) == ["config.json", "model.onnx"]
    )
    assert 0 < result.error < 1e-5
    description = json.loads((result.folder / "config.json").read_bytes())
    assert description["format_version"] == 1
    assert (description["labels"], nf.Config(**description["config"])) == (["否", "是"], small())
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def test_a_pipeline_describes_itself(tmp_path):
    class Pipeline:
        model = nf.Seq2Seq(small())

        def generation(self):
            return None

        pooling = generation

        def describe_export(self, folder, engine):
            for name in ("config.json", "tokenizer.json"):
                (folder / name).write_text("its own")
            return lambda: None

        with_beams = patching = scope = calibration_ids = float32_engine = generation

    files = to_onnx(Pipeline(), str(tmp_path)).files
    assert files == [
        "config.json",
        "decoder_model_merged.onnx",
        "encoder_model.onnx",
        "model.onnx_data",
        "tokenizer.json",
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == files
    assert (tmp_path / "config.json").read_text() == "its own"


def acausal():
    model = nf.LanguageModel(small())
    model.decoder.blocks[0].attention.causal = False
    return model


def broken():
    model = nf.LanguageModel(small())
    model.output.assign(np.full(model.output.shape, np.nan))
    return model


FAILURES = {
    "the op unruled has no ONNX rule": lambda: Embedded(unruled),
    "custom op sin has no ONNX rule": lambda: Embedded(sine(None)),
    "differs from the model": lambda: Embedded(sine(lambda graph, x: graph.node("Cos", x))),
    "not valid ONNX.*Sine": lambda: Embedded(sine(lambda graph, x: graph.node("Sine", x))),
    "cannot load.*int64": lambda: Embedded(sine(lambda graph, x: graph.node("Mul", x, 2))),
    "cannot run": lambda: Embedded(sine(lambda g, x: g.node("Sin", g.node("Reshape", x, [1, 1, 16])))),
    "must return a graph.node": lambda: Embedded(sine(lambda graph, x: None)),
    "reads a tensor's values": lambda: Embedded(lambda x: x if x.numpy().sum() > 0 else ops.add(x, x)),
    r"shape \(4, 7\), the graph differs": lambda: Embedded(
        lambda x: ops.add(x, x) if x.layout.tokens > 1 else x
    ),
    "makes a tensor or tokens from arrays": lambda: Embedded(lambda x: x.run.tensor([np.ones((1, 2))])),
    "must return one tensor, not tuple": lambda: Embedded(lambda x: (x, x)),
    "pass input_width": lambda: nn.LayerNorm(4),
    "callable with one input": lambda: nn.CrossAttention(small(), np.random.default_rng(0)),
    "Module must be callable": nf.Module,
    "needs a decoder layer": lambda: nf.Seq2Seq(small(decoder_layers=0)),
    "must be causal": acausal,
    "holds NaN": broken,
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_failure_names_its_cause_and_leaves_nothing(tmp_path, capfd, message):
    with pytest.raises(ExportError, match=message):
        to_onnx(FAILURES[message](), tmp_path / "new" / "out")
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset": 17}, "opset must be from 18 to 23, not 17"),
        ({"opset": 99}, "opset must be"),
        ({"opset": "18"}, "opset must be"),
        ({"int8": True, "int4": True}, "not both"),
        ({"int4": True, "opset": 18}, "int4 needs opset 21"),
        ({"beams": 2}, "beams need a pipeline"),
        ({"input_width": 0}, "input_width must be"),
        ({"input_width": 16}, "takes tokens"),
    ],
)
def test_a_bad_option_is_refused(tmp_path, options, message):
    with pytest.raises(nf.InputError, match=message):
        to_onnx(nf.LanguageModel(small()), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_something_that_is_no_model_is_refused(tmp_path):
    with pytest.raises(nf.InputError, match="this str has none"):
        to_onnx("run", tmp_path)


def test_an_occupied_place_is_left_alone(tmp_path):
    (tmp_path / "model.onnx").write_text("earlier")
    for out in (tmp_path, tmp_path / "model.onnx"):
        with pytest.raises(nf.InputError, match="not an empty folder"):
            to_onnx(nf.LanguageModel(small()), out)
    with pytest.raises(nf.InputError, match="cannot write"):
        to_onnx(nf.LanguageModel(small()), tmp_path / "model.onnx" / "out")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
