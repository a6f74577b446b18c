"""A tagger of few sentences."""

import numpy as np

import numbaformer as nf
from numbaformer.training.settings import read_toml
from tests.tasks.little_data import assert_resumes_exactly


def sentences(count, seed=0):
    """One word in eight is a name, and names are digits."""
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        words = list(random.choice(list("uvwxyz"), 8))
        words[random.integers(8)] = random.choice(list("123"))
        found.append((words, ["B-N" if word.isdigit() else "O" for word in words]))
    return found


def test_one_step_from_a_probe_finds_the_names_and_one_from_a_random_head_does_not(encoder, tmp_path):
    options = {"from_": encoder, "steps": 1, "progress": False}
    probed = nf.train("tag", sentences(60), out=tmp_path / "probed", **options)
    plain = nf.train("tag", sentences(60), out=tmp_path / "plain", probe=False, **options)
    assert plain.evaluate(sentences(50, 1))["f1"] < 40 < 80 < probed.evaluate(sentences(50, 1))["f1"]


def test_by_default_it_has_a_budget_and_leaves_the_table_of_embeddings(encoder, tmp_path):
    pipe = nf.train("tag", sentences(40), from_=encoder, out=tmp_path, progress=False)
    before, after = nf.load(encoder).model, pipe.model
    assert read_toml(tmp_path / "run.toml")["epochs"] == 6
    np.testing.assert_equal(after.weights()["embedding.table"], before.weights()["embedding.table"])
    assert (after.config.pooling, after.config.pooled_norm) == (before.config.pooling, False)


def test_it_resumes_exactly(encoder, tmp_path, monkeypatch):
    assert_resumes_exactly("tag", sentences(40), tmp_path, monkeypatch, from_=encoder, epochs=1)
