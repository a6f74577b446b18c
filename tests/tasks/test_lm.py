import math

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.tasks import lm
from numbaformer.text.tokenizer import Tokenizer
from tests.pretrained.checkpoints import make

VERSE = "one two 三, four\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm")
    (folder / "text.txt").write_text(VERSE * 300, "utf-8")
    shape = {
        "width": 32,
        "heads": 2,
        "ffn_width": 64,
        "layers": 1,
        "max_length": 16,
        "tokenizer": "characters",
    }
    options = {"steps": 400, "activation": "swiglu", "rms_norm": True, "progress": False}
    nf.train("lm", folder / "text.txt", out=folder / "run", **shape, **options)
    return folder / "run"


def test_it_writes_far_past_its_context_natively_and_as_an_export(run, tmp_path):
    nf.export.to_onnx(nf.load(run), tmp_path / "onnx")
    for pipe in (nf.load(run), nf.load(tmp_path / "onnx")):
        for beams in (1, 3):
            found = pipe.predict(["one t", "", "one two 三, fo"], max_new_tokens=60, beams=beams)
            assert found == [(VERSE * 6)[start : start + 60] for start in (5, 0, 13)]


def test_a_sample_is_the_same_streamed_alone_and_in_a_batch(run):
    pipe, options = nf.load(run), {"temperature": 3.0, "seed": 4, "max_new_tokens": 50}
    pieces = list(pipe.stream("one", **options))
    assert len(pieces) >= 5  # stray bytes, which such heat may give, are held back up to nine at a time
    assert (
        ["".join(pieces)]
        == pipe.predict(["one"], **options)
        == pipe.predict(["one", "two 三, fo"], **options)[:1]
    )


def test_a_character_that_spans_tokens_streams_whole():
    tokenizer = Tokenizer.learn(["ab ab"], 300, template="stream")
    before, ids = tokenizer.encode_batch(["天天天天", "你 ab😀"])
    assert len(ids) > 7
    assert list(tokenizer.spell(ids, before)) == ["你", " ", "ab", "😀"]


def test_the_loss_is_the_models_own_with_any_line_end(run, tmp_path):
    pipe, text = nf.load(run), "one four\n\ntwo two one two 三\n"
    ids = pipe.tokenizer.encode(text)
    expected = float(pipe.model.loss(nf.Run(), [ids[:17], ids[16:]], None))
    for name, data in (("unix", text), ("windows", text.replace("\n", "\r\n").rstrip())):
        (tmp_path / name).write_bytes(data.encode())
        scores = pipe.evaluate(tmp_path / name)
        assert (scores["loss"], math.log(scores["perplexity"])) == pytest.approx(
            (expected, expected), rel=1e-5
        )


def test_a_prompt_that_leaves_no_room_is_refused(run):
    with pytest.raises(nf.InputError, match=r"line 2.*context of 16 tokens, not 16"):
        nf.load(run).predict(["one", VERSE])


def test_each_epoch_cuts_the_whole_stream_at_other_places():
    windows = lm.Windows.of(np.arange(100, dtype=np.int32), 16, shifts=True)
    epochs = [windows.draw(np.random.default_rng(seed))[0] for seed in range(4)]
    assert len({each[0][0] for each in epochs}) > 1
    for each in epochs:
        assert [len(window) - 1 for window in each] == windows.predictions.tolist()
        assert len(set(np.concatenate(each))) == 100


def test_long_text_is_encoded_in_stretches_with_the_same_ids(monkeypatch):
    text = "ab  ab\n\n ab\nb a\n" * 9
    tokenizer = Tokenizer.learn([text], 300, template="stream")
    monkeypatch.setattr(lm, "_STRETCH", 5)
    assert np.concatenate(list(lm._encode(tokenizer, [text[:31], text[31:]]))).tolist() == tokenizer.encode(
        text
    )


@pytest.mark.parametrize(("family", "head"), [("GPT2", "LMHeadModel"), ("Llama", "ForCausalLM")])
def test_fine_tuning_a_checkpoint_lowers_its_loss(run, family, head, tmp_path):
    make(tmp_path / "in", family, head)
    text = run.parent / "text.txt"
    nf.train("lm", text, out=tmp_path / "run", from_=tmp_path / "in", steps=40, lr=1e-2, progress=False)
    assert (
        nf.load(tmp_path / "run").evaluate(text)["loss"] < nf.load(tmp_path / "in").evaluate(text)["loss"] / 2
    )


@pytest.mark.parametrize("ending", ["<|endoftext|>\n", "\n<|endoftext|>\n"])
@pytest.mark.parametrize("tuned", [False, True])
def test_an_end_token_at_a_lines_end_teaches_the_model_to_stop(ending, tuned, tmp_path):
    (tmp_path / "text.txt").write_text(f"Motto: soup.{ending}" * 300)
    make(tmp_path / "in", "GPT2", "LMHeadModel")
    start = {"from_": tmp_path / "in", "lr": 1e-2} if tuned else {"layers": 1, "width": 32}
    nf.train("lm", tmp_path / "text.txt", out=tmp_path / "run", steps=120, progress=False, **start)
    assert nf.load(tmp_path / "run").predict(["Motto:"])[0].rstrip() == " soup."
