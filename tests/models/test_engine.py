import numpy as np
import pytest

import numbaformer as nf
from numbaformer.models.engine import NativeEngine
from numbaformer.search import Strategy, best_candidates, generate

CONFIG = nf.Config(
    vocab_size=70, width=24, heads=3, ffn_width=40, encoder_layers=1, decoder_layers=2, tie_embeddings=False
)
INPUTS = [[5], [9, 8, 7, 6, 5, 4, 3], [11, 12]]


class Uncached:
    """Runs each whole sequence by itself at every step."""

    vocab_size, max_length = CONFIG.vocab_size, CONFIG.max_length

    def __init__(self, model):
        self.model = model

    def start(self, prefixes, sources, steps, beams):
        self.rows = [
            [prefix] if sources is None else [sources[i], prefix] for i, prefix in enumerate(prefixes)
        ]
        return self

    def candidates(self, count):
        run = nf.Run(self.model.device)
        logits = [self.model(*(run.tokens([ids]) for ids in row)).numpy()[-1] for row in self.rows]
        return best_candidates(np.array(logits), count)

    def advance(self, parents, tokens):
        rows = [self.rows[parent] for parent in parents]
        self.rows = [[*row[:-1], [*row[-1], token]] for row, token in zip(rows, tokens, strict=True)]


@pytest.mark.parametrize("kind", [nf.Seq2Seq, nf.LanguageModel])
@pytest.mark.parametrize("strategy", [Strategy(), Strategy(beams=4), Strategy(temperature=1, top_p=0.9)])
def test_cached_batched_search_equals_full_passes_of_one_sequence(kind, strategy, device):
    model = kind(CONFIG).to(device)
    inputs = ([[1]] * 3, INPUTS) if kind is nf.Seq2Seq else (INPUTS, None)
    cached, expected = (
        generate(engine, *inputs, limits=[20, 3, 9], end=2, strategy=strategy)
        for engine in (NativeEngine(model), Uncached(model))
    )
    assert [found.tokens for found in cached] == [found.tokens for found in expected]
    assert [found.log_prob for found in cached] == pytest.approx([f.log_prob for f in expected], abs=1e-3)


def test_a_translator_needs_sources():
    with pytest.raises(nf.InputError, match="sources"):
        generate(NativeEngine(nf.Seq2Seq(CONFIG)), [[1]], limits=3, end=2)
