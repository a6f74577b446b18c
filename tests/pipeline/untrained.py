import numbaformer as nf
from numbaformer.inference.engine import NativeEngine
from numbaformer.tasks import get_task
from numbaformer.text.demo_sentences import sentence_pairs
from numbaformer.text.tokenizer import Tokenizer

TEXTS = [text for pair in sentence_pairs()[::40] for text in pair]
TASKS = {  # the model, the vocabulary's framing, and the task's own fields
    "translate": (nf.Seq2Seq, "sentences", {"length_ratio": 1}),
    "lm": (nf.LanguageModel, "stream", {}),
    "mlm": (nf.MaskedLanguageModel, "encoder", {}),
    "embed": (nf.Encoder, "encoder", {}),
    "classify": (nf.Classifier, "encoder", {"labels": ["no", "yes"], "pairs": True}),
    "tag": (nf.Tagger, "encoder", {"labels": ["O", "B-x"]}),
}


def untrained(task, **changes):
    """A small pipeline with random weights."""
    kind, template, fields = TASKS[task]
    tokenizer = Tokenizer.learn(TEXTS, 420, template=template)
    shape = {"width": 16, "heads": 4, "ffn_width": 24, "encoder_layers": 2, "decoder_layers": 2}
    config = nf.Config(vocab_size=tokenizer.vocab_size, **{**shape, "max_length": 500, **changes})
    model = kind(config, *[fields["labels"]] if "labels" in fields else [])
    return nf.Pipeline(get_task(task)(tokenizer, config.max_length, **fields), NativeEngine(model), model)
