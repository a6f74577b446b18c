"""T5, BART and Marian beside transformers' own, on tiny random models."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import numbaformer as nf
from numbaformer.text.demo_sentences import sentence_pairs
from tests.pretrained.checkpoints import (
    TRANSLATORS,
    assert_close,
    assert_same_gradients,
    edit,
    make,
    translator_logits,
)

random = np.random.default_rng(0)
SOURCES, TARGETS = ([random.integers(5, 100, n).tolist() for n in lengths] for lengths in ((48, 3), (7, 40)))
TEXTS = ["Why do we work?", "the cat", "I read a book , today ."]
VARIANTS = [(*each, {}) for each in TRANSLATORS]
VARIANTS += [(*TRANSLATORS[0], {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False})]


def generated(folder, texts, **options):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = (model.generate(**tokenizer(text, return_tensors="pt"), **options)[0] for text in texts)
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in found]


def in_the_search_graph(pipe, folder, rows, **options):
    """The rows are padded at the right."""
    nf.export.to_onnx(pipe, folder)
    mask = np.arange(max(map(len, rows))) < np.array([[len(row)] for row in rows])
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
    feeds |= {name: np.array(value) for name, value in options.items()}
    return onnxruntime.InferenceSession(folder / "generate.onnx").run(None, feeds)[0].tolist()


@pytest.mark.parametrize(("family", "head", "changes"), VARIANTS, ids=str)
def test_logits_and_gradients_match_transformers(family, head, changes, tmp_path, caplog):
    theirs = make(tmp_path, family, head, **changes)
    caplog.clear()
    ours, run = nf.load(tmp_path).model, nf.Training()
    assert not caplog.records, "every option that transformers writes is known"
    run.dropout = lambda rate, layout: None
    found = ours(run.tokens(SOURCES), run.tokens(TARGETS))
    expected = translator_logits(theirs, SOURCES, TARGETS)
    assert_close(found.numpy(), expected)
    expected.backward(upstream := torch.randn(expected.shape))
    run.backward(found, upstream.numpy())
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize(("family", "head", "changes"), VARIANTS, ids=str)
def test_it_writes_transformers_text_in_every_form(family, head, changes, tmp_path):
    make(tmp_path / "in", family, head, **changes)
    pipe, expected = nf.load(tmp_path / "in"), generated(tmp_path / "in", TEXTS, max_new_tokens=12)
    pipe.save(tmp_path / "saved")
    sources = pipe.tokenizer.encode_batch(TEXTS)
    written = in_the_search_graph(nf.load(tmp_path / "saved"), tmp_path / "onnx", sources, max_new_tokens=12)
    assert list(map(pipe.task.decode, written)) == expected
    nf.load(tmp_path / "saved").to_transformers(tmp_path / "out")
    for folder in ("in", "saved", "onnx", "out"):
        assert nf.load(tmp_path / folder).predict(TEXTS, max_new_tokens=12) == expected
    assert generated(tmp_path / "out", TEXTS, max_new_tokens=12) == expected
    small = nf.quantize(tmp_path / "in", tmp_path / "int8")
    assert small.predict(TEXTS) == nf.load(tmp_path / "in", precision="int8").predict(TEXTS)
    assert len(pipe.inspect(TEXTS[0], "the").cross) == pipe.model.config.decoder_layers


@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 2, "min_length": 9, "forced_bos_token_id": 0},
        {"suppress_tokens": list(range(20, 200)), "begin_suppress_tokens": list(range(200, 260))},
        {
            "num_beams": 4,
            "length_penalty": 2.0,
            "early_stopping": True,
            "no_repeat_ngram_size": 3,
            "min_length": 4,
        },
        {"num_beams": 3, "forced_eos_token_id": None},
        {"num_beams": 3, "length_penalty": 0.5, "early_stopping": "never", "repetition_penalty": 1.3},
        {"num_beams": 2, "no_repeat_ngram_size": 1, "renormalize_logits": True},
    ],
    ids=str,
)
def test_a_checkpoints_generation_settings_are_obeyed(settings, tmp_path):
    model = make(tmp_path / "in", *TRANSLATORS[1])
    model.final_logits_bias[0, 2] = 1.2  # so that the end token is a rival
    model.save_pretrained(tmp_path / "in")
    edit(tmp_path / "in", "generation_config.json", max_length=14, _from_model_config=False, **settings)
    nf.load(tmp_path / "in").to_transformers(tmp_path / "out")
    expected = generated(tmp_path / "in", TEXTS)
    assert nf.load(tmp_path / "in").predict(TEXTS) == expected == nf.load(tmp_path / "out").predict(TEXTS)
    pipe = nf.load(tmp_path / "in")
    written = in_the_search_graph(pipe, tmp_path / "onnx", pipe.tokenizer.encode_batch(TEXTS))
    assert [pipe.task.decode(ids) for ids in written] == expected


@pytest.mark.parametrize(
    "settings",
    [{"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 4}, {"repetition_penalty": 1.5}, {}],
    ids=str,
)
def test_the_search_graph_obeys_a_language_models_settings_wherever_its_prompts_are_padded(
    settings, tmp_path
):
    model = make(tmp_path / "in", "GPT2", "LMHeadModel")

    def continued(prompt):
        return model.generate(torch.tensor([prompt]), max_new_tokens=9)[0, len(prompt) :].tolist()

    prompts = [[7], [30, 31, *continued([30, 31])], [40, 41, 42]]
    free = list(map(continued, prompts))
    settings = settings or {"bad_words_ids": [[7, free[0][0]], [40, 41, 42, *free[2][:2]]]}
    edit(tmp_path / "in", "generation_config.json", _from_model_config=False, **settings)
    model = type(model).from_pretrained(tmp_path / "in")
    written = in_the_search_graph(nf.load(tmp_path / "in"), tmp_path / "onnx", prompts, max_new_tokens=9)
    assert [ids[-9:] for ids in written] == list(map(continued, prompts)) != free


def test_a_language_models_banned_words_are_obeyed(tmp_path):
    model = make(tmp_path, "GPT2", "LMHeadModel")
    pipe = nf.load(tmp_path)
    prompt = pipe.tokenizer.encode("the cat")
    free = model.generate(torch.tensor([prompt]), max_new_tokens=3)[0, -3:].tolist()
    edit(
        tmp_path,
        "generation_config.json",
        bad_words_ids=[free[:2]],
        no_repeat_ngram_size=3,
        _from_model_config=False,
    )
    written = (
        type(model).from_pretrained(tmp_path).generate(torch.tensor([prompt]), max_new_tokens=9)[0].tolist()
    )
    assert written[len(prompt) :][:2] != free[:2]
    assert nf.load(tmp_path).predict(["the cat"], max_new_tokens=9) == [
        "".join(pipe.tokenizer.spell(written[len(prompt) :], prompt))
    ]


def test_marian_cuts_each_language_by_its_own_model(tmp_path):
    make(tmp_path / "in", *TRANSLATORS[2])
    task = nf.load(tmp_path / "in").task
    nf.load(tmp_path / "in").to_transformers(tmp_path / "out")
    for theirs in map(transformers.AutoTokenizer.from_pretrained, (tmp_path / "in", tmp_path / "out")):
        for source, target in sentence_pairs()[::301]:
            expected = theirs(f">>cmn_Hans<<  {source} Ⅳ☃", text_target=target)
            assert task.tokenizer.encode(f">>cmn_Hans<<  {source} Ⅳ☃") == expected["input_ids"]
            assert task.target_tokenizer.encode(target) == expected["labels"]


@pytest.mark.parametrize(("family", "head"), TRANSLATORS)
def test_fine_tuning_learns_transformers_targets_with_a_prefix(family, head, tmp_path, command):
    theirs, tokenizer = make(tmp_path / "in", family, head), transformers.AutoTokenizer.from_pretrained("in")
    edit(tmp_path / "in", "generation_config.json", min_length=30, max_length=40)
    pairs = [("we work", "我们" if family == "Marian" else "the 1"), ("a cat", "we")]
    options = {"from_": "in", "prefix": "to: ", "valid": pairs[:1], "progress": False}
    nf.train("translate", pairs * 8, out="still", steps=1, lr=1e-12, **options)
    expected = theirs(**tokenizer("to: we work", text_target=pairs[0][1], return_tensors="pt")).loss.item()
    assert json.loads((tmp_path / "still/history.jsonl").read_text())["valid_loss"] == pytest.approx(
        expected, 1e-4
    )

    pipe = nf.train(
        "translate", pairs * 8, out="run", steps=150, lr=1e-2, dropout=0.0, **options | {"valid": pairs}
    )
    assert pipe.predict(["we work", "a cat"]) == [pairs[0][1], "we"]
    assert command("predict run --prefix", "", stdin="to: a cat\n").output == "we\n"
    pipe.to_transformers("out")
    assert generated("out", ["to: we work"], max_new_tokens=20) == [pairs[0][1]]


def test_a_tuned_translator_takes_its_length_limit_and_its_prefix_to_transformers(tmp_path):
    make(tmp_path / "in", "T5", "ForConditionalGeneration")
    rows, text = [("the a", "the b " * 12)] * 20, "the c"
    pipe = nf.train("translate", rows, out=tmp_path / "run", from_=tmp_path / "in", prefix="say: ", steps=1)
    pipe.to_transformers(tmp_path / "out")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(model.config.prefix + text)[
        "input_ids"
    ]
    assert ids == pipe.tokenizer.encode("say: " + text)
    assert model.generation_config.max_new_tokens == pipe.task.max_length - 1
    assert nf.load(tmp_path / "out").predict_details([text]) == pipe.predict_details([text])
