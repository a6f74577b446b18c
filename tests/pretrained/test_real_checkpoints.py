"""Published checkpoints beside transformers: `pytest -s --downloads tests/pretrained`. They take 4 GB."""

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import numbaformer as nf
from numbaformer.tasks.truncation import encode_rows
from tests.pretrained.checkpoints import assert_close, outputs

ENGLISH = ["Ada Lovelace wrote to Charles Babbage from London.", "It's a dull, plodding film! " * 30, "Café?"]
CHINESE = ["这家酒店的位置很好，但是房间太小了。", "为什么我们要工作？"]
CHECKPOINTS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("", ENGLISH),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("ForSequenceClassification", ENGLISH),
    "intfloat/e5-small-v2": ("", ENGLISH),
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": ("", ENGLISH[:1] + CHINESE),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("ForSequenceClassification", ENGLISH),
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
    batch = [*pipe.tokenizer.encode_batch(texts), *encode_rows(pipe.task, [(texts[0], texts[-1])], [1])]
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
