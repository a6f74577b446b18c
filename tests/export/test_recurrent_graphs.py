"""Recurrent models as ONNX's own operators. Exporting itself compares batches with holes and empty rows."""

import numpy as np
import onnx
import pytest

import numbaformer as nf
from numbaformer.export import to_onnx
from numbaformer.export.runner import open_engine
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.search import generate
from tests.export.conftest import PAIRS
from tests.export.models import Graph, assert_close, shaken, small

CELLS = ["lstm", "rnn"]


@pytest.mark.parametrize("cell", CELLS)
def test_an_encoder_is_one_bidirectional_operator_a_layer(cell, tmp_path):
    model = shaken(nf.Tagger(small(recurrence=cell, ffn_width=14), ["a", "b"]))
    assert to_onnx(model, tmp_path).error < 1e-5
    nodes = [node for node in onnx.load(tmp_path / "model.onnx").graph.node if node.op_type == cell.upper()]
    assert [onnx.helper.get_node_attr_value(node, "direction") for node in nodes] == [b"bidirectional"] * 2


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("kind", [nf.Seq2Seq, nf.LanguageModel])
def test_beam_search_finds_the_same_in_onnx(kind, cell, tmp_path):
    """The language model outgrows its context."""
    model = shaken(kind(small(recurrence=cell, max_length=8)))
    assert to_onnx(model, tmp_path).error < 1e-4
    given = ([[1]] * 3, [[3, 4, 5, 6], [], [7]]) if kind is nf.Seq2Seq else ([[1, 2, 3], [4], [5, 6]], None)
    native, exported = (
        [
            found.tokens
            for found in generate(engine, *given, limits=7, end=None, sampling=SamplingParameters(beams=3))
        ]
        for engine in (NativeEngine(model), open_engine(tmp_path, threads=1))
    )
    assert exported == native


def test_a_translator_ignores_its_past_state_until_told_to_use_it(tmp_path):
    model, run = shaken(nf.Seq2Seq(small(recurrence="lstm"))), nf.Run()
    decoder, memory = Graph(to_onnx(model, tmp_path).folder / "decoder_model_merged.onnx"), [[3, 4]]
    outputs = decoder(
        input_ids=[[1, 5]],
        encoder_hidden_states=model.encode(run.tokens(memory)).sequences(),
        encoder_attention_mask=[[1, 1]],
        use_cache_branch=[False],
        **decoder.past(1, length=1),
    )
    assert_close(outputs["logits"][0], model(run.tokens(memory), run.tokens([[1, 5]])))
    assert outputs["present.1.decoder.cell"].shape == (1, 1, 1, 24)


@pytest.mark.parametrize(("task", "cell"), [("translate", "lstm"), ("lm", "lstm"), ("translate", "rnn")])
def test_the_generating_graph_writes_what_predict_does_and_exporting_is_quiet(task, cell, tmp_path, caplog):
    """So short a run leaves translations that never end, and the language model outgrows its context."""
    rows = PAIRS[:40] if task == "translate" else [pair[:1] for pair in PAIRS[:40]]
    shape = {"width": 16, "ffn_width": 16, "max_length": 24, "steps": 2}
    pipe = nf.train(task, rows, out=tmp_path / "run", preset=cell, progress=False, **shape)
    shaken(pipe.model)
    caplog.clear()
    graph = Graph(to_onnx(pipe, tmp_path / "onnx").folder / "generate.onnx")
    assert not caplog.records

    ids, steps = pipe.tokenizer.encode(PAIRS[0][0]), 40 if task == "lm" else 9
    outputs = graph(input_ids=[ids], attention_mask=np.ones((1, len(ids)), np.int64), max_new_tokens=steps)
    given = ([ids], None) if task == "lm" else ([[pipe.tokenizer.start_id]], [ids])
    (native,) = generate(NativeEngine(pipe.model), *given, limits=steps, end=pipe.generation().ends)
    assert outputs["sequences"][0, len(given[0][0]) :].tolist()[: len(native.tokens)] == native.tokens
    assert len(native.tokens) == steps
