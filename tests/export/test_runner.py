import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numbaformer as nf
from numbaformer import reference
from numbaformer.export import to_onnx
from numbaformer.export.runner import open_engine
from numbaformer.inference.scores import best_candidates
from tests.export.models import shaken, small


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    config = small(max_length=12, key_heads=1)
    models = {
        "translator": nf.Seq2Seq(config),
        "writer": nf.LanguageModel(config),
        "classifier": nf.Classifier(config, ["a", "b"]),
    }
    return {n: (m, to_onnx(shaken(m), tmp_path_factory.mktemp(n)).folder) for n, m in models.items()}


@pytest.mark.parametrize("kind", ["translator", "writer"])
def test_rows_that_repeat_move_and_leave_keep_their_own_past(exported, kind):
    model, folder = exported[kind]
    engine, random = open_engine(folder, threads=1), np.random.default_rng(0)
    sources = [[3, 4, 5, 6], [], [7]] if kind == "translator" else None
    written = [[1], [1], [1]] if sources else [[1, 2, 3], [4], [5, 6]]
    rows = engine.start(written, sources, 7)
    for parents in ([0, 1, 2], [0, 0, 1, 1, 2, 2], [1, 0, 3, 3, 5, 4], [5, 0, 2], [0, 1], [1]):
        tokens = random.integers(engine.vocab_size, size=len(parents))
        rows.advance(np.array(parents), tokens)
        written = [[*written[parent], token] for parent, token in zip(parents, tokens, strict=True)]
        sources = sources and [sources[parent] for parent in parents]
        run = nf.Run()
        logits = model(*(run.tokens(batch) for batch in (sources, written) if batch))
        ids, log_probs = reference.best_candidates([rows[-1] for rows in logits.sequences()], 4)
        np.testing.assert_array_equal(rows.candidates(4).ids, ids)
        np.testing.assert_allclose(rows.candidates(4).log_probs, log_probs, atol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 7, 50])
def test_ties_go_to_the_lower_id(count):
    logits = np.random.default_rng(0).integers(4, size=(6, 50)).astype(np.float32)
    found, expected = best_candidates(logits, count), reference.best_candidates(logits, count)
    np.testing.assert_array_equal(found.ids, expected[0])
    np.testing.assert_allclose(found.log_probs, expected[1], atol=1e-5)


def test_logits_of_nan_still_give_ids():
    assert best_candidates(np.float32([[np.nan] * 3, [1, np.nan, 2]]), 2).ids.tolist() == [[0, 1], [2, 0]]


@pytest.mark.parametrize(
    ("kind", "prefixes", "sources", "message"),
    [
        ("translator", [[1]], [[23]], "token id 23 in sources is outside the vocabulary"),
        ("translator", [[1]], [[2] * 13], "13 positions, but max_length is 12"),
        ("translator", [[1]], None, "needs a source for each prefix"),
        ("translator", [[1], [1, 2]], [[3], [4]], "prefixes of one length"),
        ("writer", [[-1]], None, "token id -1 in prefixes"),
        ("writer", [[1], []], None, "none may be empty"),
        ("writer", [[1]], [[2]], "takes no sources"),
    ],
)
def test_bad_tokens_are_refused(exported, kind, prefixes, sources, message):
    with pytest.raises(nf.InputError, match=message):
        open_engine(exported[kind][1]).start(prefixes, sources, 1)


def test_writing_beyond_the_last_position_is_refused(exported):
    rows = open_engine(exported["writer"][1]).start([[1] * 12], None, 2)
    with pytest.raises(nf.InputError, match="13 positions, but max_length is 12"):
        rows.advance(np.array([0]), np.array([1]))


def test_a_folder_with_no_usable_graph_is_refused(exported, tmp_path):
    with pytest.raises(nf.InputError, match="not a model that writes text"):
        open_engine(exported["classifier"][1]).start([[1]], None, 1)
    with pytest.raises(nf.InputError, match="holds neither"):
        open_engine(tmp_path)
    (tmp_path / "model.onnx").write_text("cut short")
    with pytest.raises(nf.InputError, match="cannot load"):
        open_engine(tmp_path)


def test_running_an_export_loads_neither_numba_nor_the_models(exported):
    script = (
        "import sys; from numbaformer.export.runner import open_engine;"
        "open_engine(sys.argv[1]).start([[1]], [[2, 3]], 1).candidates(2);"
        "print(sorted({'numba', 'numbaformer.models', 'numbaformer.nn'} & set(sys.modules)))"
    )
    command, root = [sys.executable, "-c", script, exported["translator"][1]], Path(__file__).parents[2]
    assert subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout == "[]\n"
