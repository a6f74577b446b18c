"""An answer under a grammar, on the GPU's back end."""

import pytest

pytest.importorskip("llguidance", reason="the structured extra is not installed")
pytest.importorskip("tokenizers", reason="a grammar needs a vocabulary")

import numbaformer as nf
from numbaformer.inference.engine import NativeEngine
from numbaformer.inference.grammar import Grammar, Lark
from numbaformer.inference.request import Request, Rules
from numbaformer.inference.search import complete
from numbaformer.text.tokenizer import Tokenizer
from tests.kernels.cuda.test_models import CONFIG, watch


def written(device, tokenizer, lark):
    rules = Rules(grammar=Grammar(Lark(f"start: {lark}"), tokenizer))
    requests = [Request([5, 6], 9, rules), Request([7], 9, rules)]
    complete(NativeEngine(nf.LanguageModel(CONFIG).to(device)), requests)
    return [each.tokens for each in requests], [each.log_prob for each in requests]


def test_it_is_the_cpus_and_logits_leave_the_device_only_when_the_likeliest_token_is_refused(
    gpu, monkeypatch
):
    tokenizer = Tokenizer.learn(["abcdefghijklmnopqrstuvwxy"], 29, characters=True, template="stream")
    downloads = watch(gpu, monkeypatch, "download")
    for lark, needs_logits in (("/[ab]cd[ef]/", True), ("/[a-y]/", False)):
        downloads.clear()
        (tokens, log_probs), expected = written("cuda", tokenizer, lark), written("cpu", tokenizer, lark)
        assert tokens == expected[0]
        assert log_probs == pytest.approx(expected[1], abs=1e-4)
        assert any(arguments[0].size >= CONFIG.vocab_size for _, arguments in downloads) == needs_logits
