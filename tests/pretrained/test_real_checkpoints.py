"""Published checkpoints beside transformers: `pytest -s --downloads tests/pretrained`. They take 8 GB."""

import random

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import numbaformer as nf
from numbaformer.inference.truncation import cut_to_fit
from numbaformer.text.demo_sentences import sentence_pairs
from tests.pretrained.checkpoints import assert_close, outputs

ENGLISH = ["Ada Lovelace wrote to Charles Babbage from London.", "It's a dull, plodding film! " * 30, "Café?"]
CHINESE = ["这家酒店的位置很好，但是房间太小了。", "为什么我们要工作？"]
ARTICLE = (
    "The town's library reopened on Monday after two years of repairs. The roof had leaked since a storm in "
    "2021, and about 4,000 books were lost. The council paid most of the cost, and readers raised the rest. "
    "The new building has a room for children, forty computers and a cafe. It will open six days a week. "
    "On the first day over nine hundred people came, more than in any week before it closed."
)
CHECKPOINTS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("", ENGLISH),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("ForSequenceClassification", ENGLISH),
    "intfloat/e5-small-v2": ("", ENGLISH),
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": ("", ENGLISH[:1] + CHINESE),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("ForSequenceClassification", ENGLISH),
    "sentence-transformers/all-mpnet-base-v2": ("", ENGLISH),
    "answerdotai/ModernBERT-base": ("ForMaskedLM", [*ENGLISH[::2], ARTICLE * 3]),  # the other text is below
    "dslim/bert-base-NER": ("ForTokenClassification", ENGLISH),
    "google-bert/bert-base-multilingual-cased": ("ForMaskedLM", CHINESE),
    "FacebookAI/roberta-base": ("ForMaskedLM", ENGLISH),
    "FacebookAI/xlm-roberta-base": ("ForMaskedLM", ENGLISH[:1] + CHINESE),
    "distilbert/distilgpt2": ("ForCausalLM", ENGLISH),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("ForCausalLM", ENGLISH),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_ids_and_outputs_match_natively_through_onnx_and_written_back(name, request, tmp_path):
    if not request.config.getoption("--downloads"):
        pytest.skip("it downloads a model; ask for that with --downloads")
    head, texts = CHECKPOINTS[name]
    pipe, tokenizer = nf.load(name), transformers.AutoTokenizer.from_pretrained(name)
    texts = [text.strip() for text in texts]
    batch = [*pipe.tokenizer.encode_batch(texts), *cut_to_fit(pipe.task, [(texts[0], texts[-1])])[0]]
    assert batch == [*tokenizer(texts)["input_ids"], tokenizer(texts[0], texts[-1])["input_ids"]]

    def theirs(source):
        with torch.no_grad():
            model = getattr(transformers, f"AutoModel{head}").from_pretrained(source, dtype=torch.float32)
            return outputs(model, batch).numpy()

    nf.export.to_onnx(pipe, tmp_path / "onnx")
    pipe.to_transformers(tmp_path / "back")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "back")(texts)["input_ids"] == batch[:-1]
    expected, engines = theirs(name), (pipe.engine, nf.load(tmp_path / "onnx").engine)
    found = [
        *(each.logits(batch) if head else each.embeddings(batch) for each in engines),
        theirs(tmp_path / "back"),
    ]
    errors = [float(abs(each - expected).max() / abs(expected).max()) for each in found]
    print("{}: {:.1e} natively, {:.1e} through ONNX, {:.1e} written back".format(name, *errors))
    assert max(errors) <= 1e-4
    if not head:
        assert_close(pipe.embed(texts), SentenceTransformer(name).encode(texts), 1e-5)


def test_five_pairs_a_label_teach_an_embedder_to_find_duplicates(request, tmp_path):
    if not request.config.getoption("--downloads"):
        pytest.skip("it downloads a model; ask for that with --downloads")
    texts = list(dict.fromkeys(source for source, _ in sentence_pairs()))
    random.Random(0).shuffle(texts)
    rows = [
        (text, f"So {(text if i % 2 else texts[-1 - i]).lower()}", "01"[i % 2])
        for i, text in enumerate(texts[:210])
    ]
    pipe = nf.train("classify", rows[:10], out=tmp_path, from_=next(iter(CHECKPOINTS)), progress=False)
    assert pipe.evaluate(rows[10:])["accuracy"] > 90


def test_modernbert_on_a_repeated_sentence_rounds_about_as_transformers_does(request):
    """It magnifies rounding so much that transformers' two attentions differ by more than 1e-4."""
    if not request.config.getoption("--downloads"):
        pytest.skip("it downloads a model; ask for that with --downloads")
    pipe = nf.load(name := "answerdotai/ModernBERT-base")
    batch = pipe.tokenizer.encode_batch([text.strip() for text in ENGLISH])
    model = transformers.AutoModelForMaskedLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        theirs, exact = outputs(model, batch).numpy(), outputs(model.double(), batch).numpy()
    assert abs(pipe.engine.logits(batch) - exact).max() <= 2 * abs(theirs - exact).max()


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"])
def test_a_translators_logits_and_text_match(name, request, tmp_path):
    if not request.config.getoption("--downloads"):
        pytest.skip("it downloads a model; ask for that with --downloads")
    pipe, tokenizer = nf.load(name), transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    texts = [f"summarize: {ARTICLE}", "translate English to German: It's a small house, isn't it?"]
    assert pipe.tokenizer.encode_batch(texts) == tokenizer(texts)["input_ids"]
    for options, own in [({"num_beams": 1}, {"beams": 1}), ({}, {}), ({"num_beams": 4}, {"beams": 4})]:
        for text in texts[: 1 if "bart" in name else 2]:
            source = tokenizer(text, return_tensors="pt")
            target = theirs.generate(**source, max_new_tokens=70, **options)
            assert pipe.predict([text], max_new_tokens=70, **own) == tokenizer.batch_decode(
                target, skip_special_tokens=True
            )
    with torch.no_grad():
        expected = theirs(**source, decoder_input_ids=target).logits[0].numpy()
    run = nf.Run()
    found = pipe.model(run.tokens(source["input_ids"].tolist()), run.tokens(target.tolist())).numpy()
    error = abs(found - expected).max() / abs(expected).max()
    print(
        f"{name}: {error:.1e} natively, {nf.export.to_onnx(pipe, tmp_path / 'onnx').error:.1e} through ONNX"
    )
    assert error <= 1e-4
