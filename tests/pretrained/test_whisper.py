"""Whisper beside transformers: the same logits, gradients and text."""

import pytest
import torch
import transformers

import numbaformer as nf
from numbaformer.data.sound import Recording
from tests.pretrained.checkpoints import assert_close, assert_same_gradients, edit
from tests.pretrained.whisper import (
    END,
    IDS,
    NO_TIMESTAMPS,
    START,
    features,
    make_whisper,
    our_logits,
    syllables,
    their_logits,
    their_text,
)

SOUNDS = [syllables(0.7), syllables(2, 330), syllables(1.3, 900)]
TARGETS = [[START, IDS["<|en|>"], IDS["<|transcribe|>"], NO_TIMESTAMPS, *range(n), END] for n in (3, 9, 1)]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    return folder, make_whisper(folder)


def test_the_logits_from_the_same_samples_are_transformers(whisper):
    pipe = nf.load(whisper[0])
    for samples, target in zip(SOUNDS, TARGETS, strict=True):
        assert_close(our_logits(pipe, samples, target), their_logits(*whisper, samples, target))


def test_the_gradients_are_transformers(whisper):
    folder, theirs = whisper
    ours = nf.load(folder).model
    inputs = [features(folder, samples)[0].T.numpy() for samples in SOUNDS]
    loss = ours.loss(nf.Training(), inputs, TARGETS)
    loss.backward()
    logits = [their_logits(*whisper, *pair)[:-1] for pair in zip(SOUNDS, TARGETS, strict=True)]
    following = torch.tensor([token for target in TARGETS for token in target[1:]])
    expected = torch.nn.functional.cross_entropy(torch.cat(logits), following)
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), 1e-5)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"task": "transcribe"}),
        ({"language": "German"}, {"language": "de"}),
        ({"language": "zh-CN", "to_english": True}, {"language": "zh", "task": "translate"}),
    ],
)
def test_the_greedy_text_is_transformers(whisper, ours, theirs):
    expected = [their_text(*whisper, samples, max_new_tokens=12, **theirs) for samples in SOUNDS]
    assert len(set(expected)) > 1
    assert nf.load(whisper[0]).predict(SOUNDS, max_new_tokens=12, **ours) == expected


def test_a_prompt_and_beams_give_transformers_text(whisper):
    folder, theirs = whisper
    pipe, options = nf.load(folder), {"language": "en", "max_new_tokens": 8}
    prompt = transformers.AutoTokenizer.from_pretrained(folder).get_prompt_ids("Ada", return_tensors="pt")
    for ours, same in [({"prompt": "Ada"}, {"prompt_ids": prompt}), ({"beams": 3}, {"num_beams": 3})]:
        expected = [their_text(folder, theirs, samples, **options, **same) for samples in SOUNDS]
        assert pipe.predict(SOUNDS, **options, **ours) == expected != pipe.predict(SOUNDS, **options)


def test_a_model_of_english_alone_is_asked_for_no_language(tmp_path):
    make_whisper(tmp_path)
    edit(tmp_path, "generation_config.json", is_multilingual=False, lang_to_id=None, task_to_id=None)
    pipe, theirs = nf.load(tmp_path), transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path)
    del theirs.generation_config.lang_to_id, theirs.generation_config.task_to_id
    [result] = pipe.predict_details(SOUNDS[:1], max_new_tokens=8)
    assert result["prediction"] == their_text(tmp_path, theirs, SOUNDS[0], max_new_tokens=8)
    assert result["language"] == "en"
    with pytest.raises(nf.InputError, match="language must be one of this model's, not 'de': en"):
        pipe.predict(SOUNDS, language="de")
    with pytest.raises(nf.InputError, match="cannot translate"):
        pipe.predict(SOUNDS, to_english=True)


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("preprocessor_config.json", "sampling_rate", 8000),
        ("preprocessor_config.json", "hop_length", 128),
        ("preprocessor_config.json", "feature_size", 80),
        ("preprocessor_config.json", "chunk_length", 30),
        ("preprocessor_config.json", "dither", 0.1),
        ("generation_config.json", "suppress_tokens", "none"),
        ("generation_config.json", "task", "translate"),
        ("config.json", "scale_embedding", True),
    ],
)
def test_a_setting_that_would_not_be_obeyed_is_refused_by_name(whisper, tmp_path, file, name, value):
    for path in whisper[0].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    edit(tmp_path, file, **{name: value})
    with pytest.raises(nf.InputError, match=name):
        nf.load(tmp_path)


@pytest.mark.parametrize("size", ["tiny", "base", "small"])
def test_openais_checkpoints_give_transformers_logits_and_text_from_a_file(size, real, caplog):
    name = f"openai/whisper-{size}"
    pipe, theirs = nf.load(name), transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    assert "does not use" not in caplog.text
    for path in (real / "ljspeech/wavs/LJ001-0002.wav", real / "ljspeech/wavs/LJ001-0005.mp3"):
        samples = Recording(str(path), "").whole(30)
        [text] = pipe.predict([path])
        assert text == their_text(name, theirs, samples)
    target = [*pipe.task.tokens.opening("en"), *pipe.tokenizer.encode(f" {text}", special_tokens=False)]
    with torch.no_grad():
        assert_close(our_logits(pipe, samples, target), their_logits(name, theirs, samples, target))
