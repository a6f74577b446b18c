"""Tiny models of each kind that a web page runs. Each function takes a new folder, and gives a pipeline."""

from dataclasses import replace

import numbaformer as nf
from numbaformer.text.words import WordRule
from tests.export.conftest import PAIRS
from tests.pretrained.checkpoints import edit, make

_TINY = {
    "width": 32,
    "heads": 2,
    "ffn_width": 64,
    "layers": 1,
    "max_length": 32,
    "lr": 5e-3,
    "progress": False,
}
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role[0] }}{{ message.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a{% endif %}"
)


def checkpoint(folder, family, head, generation=None, **changes):
    make(folder, family, head, **changes)
    if generation:
        edit(folder, "generation_config.json", **generation)
    return nf.load(folder)


def with_fields(pipe, **fields):
    pipe.task = replace(pipe.task, **fields)
    return pipe


def chinese_classifier(folder):
    rows = [(text, "问句" if "？" in text else "陈述") for _, text in PAIRS]
    return nf.train("classify", rows, out=folder, steps=30, **_TINY)


def entailment(folder):
    labels = dict(enumerate(["contradiction", "neutral", "entailment"]))
    return checkpoint(folder, "Bert", "ForSequenceClassification", id2label=labels)


def several_labels(folder):
    return checkpoint(
        folder, "Roberta", "ForSequenceClassification", problem_type="multi_label_classification"
    )


def reranker(folder):
    pipe = checkpoint(folder, "Bert", "ForSequenceClassification", id2label={0: "LABEL_0"})
    return with_fields(pipe, prompts={"query": "q: "}, default_prompt="query")


def embedder(folder):
    prompts = {"query": "ask: ", "document": "doc: "}
    return with_fields(
        checkpoint(folder, "Bert", "Model"), prompts=prompts, include_prompt=False, normalise=True
    )


def chinese_tagger(folder):
    """It marks the first two characters of each clause."""
    rows = [(list(text), ["B-名", "I-名"] + ["O"] * (len(text) - 2)) for _, text in PAIRS]
    return nf.train("tag", rows, out=folder, steps=30, **_TINY)


def tagger(folder):
    return checkpoint(folder, "Roberta", "ForTokenClassification")


def tagger_of_posts(folder):
    """Its words may start inside an emoji, and its vocabulary is SentencePiece's."""
    vocabulary = marian(folder / "vocabulary").tokenizer
    rule = WordRule(groups_posts=True, drops_metaspace=True)._asdict()
    return with_fields(tagger(folder / "model"), tokenizer=vocabulary, word_rule=rule)


def masked(folder):
    return checkpoint(folder, "Bert", "ForMaskedLM")


def answerer(folder):
    return checkpoint(folder, "Bert", "ForQuestionAnswering")


def chinese_translator(folder):
    return nf.train("translate", PAIRS, out=folder, steps=100, **_TINY)


def summariser(folder):
    rules = {"num_beams": 3, "early_stopping": True, "no_repeat_ngram_size": 2, "length_penalty": 2.0}
    rules |= {"min_length": 4, "max_length": 10, "forced_bos_token_id": 0, "forced_eos_token_id": 2}
    return checkpoint(folder, "Bart", "ForConditionalGeneration", rules)


def marian(folder):
    return checkpoint(
        folder, "Marian", "MTModel", {"num_beams": 2, "max_length": 8, "renormalize_logits": True}
    )


def recurrent(folder):
    text = [pair[1:] for pair in PAIRS]
    return nf.train("lm", text, out=folder, preset="lstm", width=32, max_length=32, steps=30, progress=False)


def chat(folder):
    make(folder, "Llama", "ForCausalLM", max_position_embeddings=160, eos_token_id=2)
    edit(folder, "generation_config.json", repetition_penalty=1.3)
    special = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "GPT2Tokenizer"}
    edit(folder, "tokenizer_config.json", chat_template=_TEMPLATE, **special)
    return nf.load(folder)
