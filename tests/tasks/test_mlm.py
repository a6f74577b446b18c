import numpy as np
import pytest
import transformers

import numbaformer as nf
from numbaformer.data import cache
from numbaformer.tasks.mlm import FillMasks
from numbaformer.text.tokenizer import Tokenizer
from tests.pretrained.checkpoints import make

LINES = ["the cat sat on the mat. a dog ran in a park.", "我们住在北京。他们喜欢喝茶。"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlm")
    (folder / "text.txt").write_text("\n".join(LINES * 200), "utf-8")
    shape = {"width": 32, "heads": 2, "ffn_width": 64, "layers": 2, "max_length": 32}
    nf.train("mlm", folder / "text.txt", out=folder / "run", steps=500, lr=5e-3, progress=False, **shape)
    return folder / "run"


def test_masks_are_filled_and_the_rest_stays_as_typed_natively_and_as_an_export(run, tmp_path):
    nf.export.to_onnx(nf.load(run), tmp_path / "onnx")
    texts = [
        "the cat [MASK] on the mat. a dog ran in a <mask>.",
        "",
        "no [SEP] mask",
        "我们住在北京[MASK]他们喜欢喝茶。",
    ]
    scores = []
    for pipe in (nf.load(run), nf.load(tmp_path / "onnx")):
        assert pipe.predict(texts) == [LINES[0], "", "no [SEP] mask", LINES[1]]
        scores.append(pipe.evaluate(run.parent / "text.txt"))
    assert scores[0]["accuracy"] > 90
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


def test_text_with_no_mask_or_past_the_limit_is_refused(run):
    with pytest.raises(nf.InputError, match=r"no \[MASK\]"):
        nf.load(run).predict(["the cat"])
    with pytest.raises(nf.InputError, match=r"line 1.*at most 32"):
        nf.load(run).predict(["the cat " * 20 + "[MASK]"])


def test_each_epoch_hides_other_tokens_in_berts_shares_and_loses_none():
    text = "abcdefghij. klmnopqrst. " * 9
    tokenizer = Tokenizer.learn([text], 300, characters=True, template="encoder")
    task, writer = FillMasks(tokenizer, 128), cache.Writer(None)
    task._write([[text] * 200], writer, "all", pairs=True)
    examples = task._stored(writer.arrays(), "all", pairs=True)
    (inputs, targets), (other, _) = (examples.draw(np.random.default_rng(seed)) for seed in (0, 1))
    assert inputs != other
    shown, answers = np.concatenate(inputs), np.concatenate(targets)
    hidden = answers >= 0
    assert tokenizer.decode(np.where(hidden, answers, shown)) == text * 200
    assert hidden.sum() == examples.predictions.sum() == pytest.approx(0.15 * examples.tokens.sum(), rel=0.03)
    assert (shown[hidden] == tokenizer.mask_id).mean() == pytest.approx(0.8, abs=0.02)
    assert (shown[hidden] == answers[hidden]).mean() == pytest.approx(0.1, abs=0.02)
    cls, sep = tokenizer.encode("")
    assert all(ids[0] == cls and ids[ids.second - 1] == ids[-1] == sep and len(ids) <= 128 for ids in inputs)
    assert np.mean([ids.second < len(ids) for ids in inputs]) == pytest.approx(0.5, abs=0.1)


def test_a_pre_trained_encoder_goes_on_to_classify(run, tmp_path):
    rows = list(zip(LINES, ["en", "zh"], strict=True)) * 10
    pipe = nf.train("classify", rows, out=tmp_path, from_=run, epochs=10, progress=False)
    assert pipe.predict(LINES) == ["en", "zh"]


def test_the_candidates_are_those_of_transformers(tmp_path):
    make(tmp_path, "Bert", "ForMaskedLM", vocab_size=110)
    [found] = nf.load(tmp_path).predict_details(["a b [MASK], c"])
    theirs = [
        e for e in transformers.pipeline("fill-mask", tmp_path, top_k=10)("a b [MASK], c") if e["token"] > 4
    ]
    assert [each["probability"] for each in found["masks"][0]] == pytest.approx(
        [e["score"] for e in theirs[:5]], rel=1e-4
    )
