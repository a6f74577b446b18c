"""Each family of checkpoints on a real GPU, beside transformers on the CPU."""

import numpy as np
import pytest

pytest.importorskip("transformers", reason="the reference is transformers")
pytest.importorskip("sentencepiece", reason="Marian's tokenizer needs it")

import torch

import numbaformer as nf
from tests.pretrained import checkpoints
from tests.pretrained.checkpoints import CLASSES, DECODERS, TRANSLATORS, assert_close, make, outputs

random = np.random.default_rng(0)
SOURCES, TARGETS = ([random.integers(5, 100, n).tolist() for n in lengths] for lengths in ((48, 3), (7, 40)))
ENCODERS = [(family, head) for family, head in CLASSES if head == "ForMaskedLM"]


@pytest.mark.parametrize(("family", "head"), [*ENCODERS, *DECODERS, *TRANSLATORS])
def test_outputs_and_gradients_match_transformers(real_gpu, family, head, tmp_path):
    theirs = make(tmp_path, family, head)
    ours, run = nf.load(tmp_path, device="cuda").model, nf.Training("cuda")
    run.dropout = lambda rate, layout: None
    if (family, head) in TRANSLATORS:
        found = ours(run.tokens(SOURCES), run.tokens(TARGETS))
        expected = checkpoints.translator_logits(theirs, SOURCES, TARGETS)
    else:
        found, expected = ours(run.tokens(SOURCES)), outputs(theirs, SOURCES)
    assert_close(found.numpy(), expected)
    expected.backward(upstream := torch.randn(expected.shape))
    run.backward(found, upstream.numpy())
    checkpoints.assert_same_gradients(ours, theirs)


@pytest.mark.parametrize(("family", "head"), [*DECODERS, *TRANSLATORS])
@pytest.mark.parametrize("beams", [1, 3])
def test_it_writes_the_cpus_text(real_gpu, family, head, beams, tmp_path):
    make(tmp_path, family, head)
    texts, options = ["Why do we work?", "the cat"], {"max_new_tokens": 20, "beams": beams}
    expected = nf.load(tmp_path).predict(texts, **options)
    assert nf.load(tmp_path, device="cuda").predict(texts, **options) == expected
