import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from numbaformer.errors import InputError
from numbaformer.inference.request import Request, Rules
from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.scores import best_candidates
from numbaformer.inference.search import complete, generate

END = 0


class RandomModel:
    """An engine whose logits are a fixed random function of the whole sequence."""

    max_length = 1000

    def __init__(self, vocab_size, seed=0):
        self.vocab_size, self.seed, self.row_counts = vocab_size, seed, []

    def logits(self, sequence=None):
        if sequence is None:  # of every row
            return np.float32(list(map(self.logits, self.sequences)))
        return 1.5 * np.random.default_rng([self.seed, len(sequence), *sequence]).normal(size=self.vocab_size)

    def log_probs(self, sequence):
        return self.logits(sequence) - np.log(np.exp(self.logits(sequence)).sum())

    def start(self, prefixes, sources, steps, beams):
        self.sequences = [list(prefix) for prefix in prefixes]
        return self

    def candidates(self, count):
        sequences = self.sequences
        self.row_counts.append(len(sequences))
        return best_candidates(np.array([self.logits(sequence) for sequence in sequences]), count)

    def advance(self, parents, tokens):
        self.sequences = [[*self.sequences[i], int(token)] for i, token in zip(parents, tokens, strict=True)]


def exhaustive(model, prefix, limit, penalty, least):
    scores = {}
    for length in range(1, limit + 1):
        for tokens in itertools.product(range(model.vocab_size), repeat=length):
            if END not in tokens[:-1] and (length > least if tokens[-1] == END else length == limit):
                total = sum(model.log_probs([*prefix, *tokens[:i]])[tokens[i]] for i in range(length))
                scores[tokens] = total / length**penalty
    return [token for token in max(scores, key=scores.get) if token != END]


@settings(deadline=None, max_examples=60)
@given(st.integers(0, 1000), st.sampled_from([-1.0, 0.0, 0.6, 1.0, 3.0]), st.integers(0, 2))
def test_a_wide_beam_equals_exhaustive_search(seed, penalty, least):
    model = RandomModel(3, seed)
    sampling = SamplingParameters(beams=81, length_penalty=penalty, min_new_tokens=least)
    [found] = generate(model, [[1]], limits=4, end=END, sampling=sampling)
    assert found.tokens == exhaustive(model, [1], 4, penalty, least)


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParameters(),
        SamplingParameters(beams=3),
        SamplingParameters(temperature=0.8, top_k=4, top_p=0.9, seed=5),
    ],
)
def test_a_result_does_not_depend_on_the_batch(sampling):
    prompts, limits = [[1], [2, 3, 4, 1], [4, 4], [3]], [3, 12, 1, 7]
    together = generate(RandomModel(6), prompts, limits=limits, end=END, sampling=sampling)
    for i, prompt in enumerate(prompts):
        alone = Request(prompt, limits[i], Rules(sampling, (END,)), key=i)
        complete(RandomModel(6), [alone])
        assert (alone.answer, alone.log_prob, alone.finish_reason == "end") == together[i]


def test_greedy_search_takes_the_likeliest_token_and_reports_its_probability():
    model = RandomModel(50)
    [found] = generate(model, [[7]], limits=5, end=None)
    steps = [model.log_probs([7, *found.tokens[:i]]) for i in range(5)]
    assert found.tokens == [step.argmax() for step in steps]
    assert found.log_prob == pytest.approx(sum(step.max() for step in steps))
    assert not found.ended


def test_finished_sequences_leave_the_batch():
    model = RandomModel(50)
    generate(model, [[1], [2], [3]], limits=[1, 4, 2], end=None)
    assert model.row_counts == [3, 2, 1, 1]


def test_the_end_token_waits_for_the_minimum_length():
    prompts = [[1] * length for length in range(1, 30)]
    found = generate(
        RandomModel(2), prompts, limits=9, end=END, sampling=SamplingParameters(min_new_tokens=4)
    )
    assert min(len(hypothesis.tokens) for hypothesis in found) == 4


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, None, 1), (0.5, 3, 1), (2, None, 0.7)])
def test_samples_follow_the_filtered_distribution(temperature, top_k, top_p):
    model = RandomModel(6)
    weights = np.exp(model.logits([1]) / temperature)
    kept = np.argsort(-weights)[:top_k]
    kept = kept[: np.searchsorted(weights[kept].cumsum() / weights[kept].sum(), top_p - 1e-9) + 1]
    sampling = SamplingParameters(temperature=temperature, top_k=top_k, top_p=top_p)
    found = generate(model, [[1]] * 3000, limits=1, end=None, sampling=sampling)
    counts = Counter(hypothesis.tokens[0] for hypothesis in found)
    assert set(counts) == set(kept)
    np.testing.assert_allclose(
        [counts[i] / 3000 for i in kept], weights[kept] / weights[kept].sum(), atol=0.03
    )


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, None, 1), (2, 9, 1), (2, None, 0.6), (3, 9, 0.5)]
)
def test_min_p_keeps_the_tokens_that_transformers_does(temperature, top_k, top_p):
    model = RandomModel(30)
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(float(temperature)),
            transformers.TopKLogitsWarper(top_k or 30),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(0.4),
        ]
    )
    expected = warpers(None, torch.tensor(model.logits([1]))[None])[0].softmax(0).numpy()
    sampling = SamplingParameters(temperature=temperature, top_k=top_k, top_p=top_p, min_p=0.4)
    found = generate(model, [[1]] * 2000, limits=1, end=None, sampling=sampling)
    shares = np.bincount([hypothesis.tokens[0] for hypothesis in found], minlength=30) / 2000
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.04)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("early_stopping", [None, "never"])
@pytest.mark.parametrize("penalty", [1000.0, -1000.0, 1e308, -1e308])
def test_a_length_penalty_of_any_size_finds_the_best_text(penalty, early_stopping):
    model = RandomModel(3)
    sampling = SamplingParameters(
        beams=81, length_penalty=penalty, min_new_tokens=1, early_stopping=early_stopping
    )
    [found] = generate(model, [[1]], limits=4, end=END, sampling=sampling)
    assert found.tokens == exhaustive(model, [1], 4, np.sign(penalty) * 100, 1)


@pytest.mark.parametrize("count", [4, 40])
def test_candidates_are_distinct_and_prefer_the_lower_id(count):
    logits = np.full((1, 40), -np.inf, np.float32)
    logits[0, [9, 5]] = 1
    ids, log_probs = best_candidates(logits, count)
    assert ids[0, :4].tolist() == [5, 9, 0, 1]
    np.testing.assert_allclose(np.exp(log_probs[0, :4]), [0.5, 0.5, 0, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"beams": 0}, "beams"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 1, "top_p": 0}, "top_p"),
        ({"top_k": 5}, "give a temperature"),
        ({"min_p": 0.1}, "give a temperature"),
        ({"temperature": 1, "min_p": 1.5}, "min_p"),
        ({"temperature": 10**400}, "temperature"),
        ({"length_penalty": -(10**400)}, "length_penalty"),
        ({"min_new_tokens": 10**30}, "min_new_tokens"),
        ({"beams": 2, "temperature": 1}, "not both"),
    ],
)
def test_a_bad_sampling_names_its_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        SamplingParameters(**options)


@pytest.mark.parametrize(("temperature", "top_p"), [(0.05, 1), (1, 1), (1, 0.9), (30, 0.3), (1e-40, 1)])
def test_sampling_without_sorting_draws_what_sorting_the_whole_vocabulary_does(temperature, top_p):
    found = [
        generate(RandomModel(3000), [[1], [2]], limits=20, end=[0, 5], sampling=sampling)
        for sampling in (
            SamplingParameters(temperature=temperature, top_p=top_p, top_k=k, min_new_tokens=3)
            for k in (None, 3000)
        )
    ]
    assert [each.tokens for each in found[0]] == [each.tokens for each in found[1]]
    assert [each.log_prob for each in found[0]] == pytest.approx([each.log_prob for each in found[1]])
