"""Training that goes on from a classifier or a tagger."""

import logging
import tomllib

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.data import cache, spool
from tests.pretrained.checkpoints import make
from tests.tasks.little_data import SMALL, assert_resumes_exactly
from tests.training.test_fit import history, interrupt_at

TOPICS = {"card": "c", "fees": "f", "loan": "l", "pin": "p", "other": "o"}  # and the word that tells each
SHAPE = {**SMALL, "tokenizer": "characters", "lr": 5e-3}


def rows(topics, count, seed=0):
    random = np.random.default_rng(seed)
    return [
        (" ".join(random.permutation([word, word, *random.choice(list("uvwxyz"), 3)])), label)
        for label, word in topics.items()
        for _ in range(count)
    ]


def sentences(types, count, seed=0):
    """Each has every one of the words, whose type may be None."""
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        words = random.permutation([*types, *random.choice(list("uvwxyz"), 3)]).tolist()
        found.append({"tokens": words, "tags": [f"B-{types[w]}" if types.get(w) else "O" for w in words]})
    return found


def accuracy(pipe, topics):
    return pipe.evaluate(rows(topics, 20, seed=9))["accuracy"]


def but(*labels):
    return {label: word for label, word in TOPICS.items() if label not in labels}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Its vocabulary has the word k, which it takes for pin."""
    data = rows(TOPICS, 40) + rows({"pin": "k"}, 20)
    nf.train("classify", data, out=(folder := tmp_path_factory.mktemp("classifier")), epochs=6, **SHAPE)
    return folder


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    data = sentences({"p": "PER", "l": "LOC", "k": None}, 60)
    nf.train("tag", data, out=(folder := tmp_path_factory.mktemp("tagger")), epochs=10, **SHAPE)
    return folder


@pytest.fixture
def go_on(classifier, tmp_path):
    def train(data, task="classify", **options):
        return nf.train(
            task, data, **{"out": tmp_path / "run", "from_": classifier, "progress": False, **options}
        )

    return train


@pytest.mark.parametrize("options", [{}, {"lora": 2}, {"epochs": 2}, {"valid": rows({"card": "k"}, 9, 1)}])
def test_corrections_are_learned_and_spare_the_other_labels(options, go_on, classifier, tmp_path, caplog):
    caplog.set_level(logging.INFO, "numbaformer")
    base = nf.load(classifier)
    assert accuracy(base, {"card": "k"}) < 10
    go_on(rows({"card": "k", "fees": "f"}, 10), **options)
    pipe = nf.load(tmp_path / "run")
    assert pipe.task.labels == base.task.labels
    assert accuracy(pipe, {"card": "k"}) > 80
    assert accuracy(pipe, TOPICS) >= accuracy(base, TOPICS) - 5
    assert "accuracy" not in caplog.text


def test_the_untouched_labels_keep_their_rows_of_the_head(go_on, classifier):
    pipe, base = go_on(rows({"card": "k"}, 10)), nf.load(classifier)
    np.testing.assert_array_equal(pipe.model.head.weight.numpy()[1:], base.model.head.weight.numpy()[1:])


@pytest.mark.parametrize("count", [1, 10])
def test_rows_of_one_new_label_extend_the_model(count, go_on, classifier):
    data = rows({"atm": "k"}, count)
    pipe = go_on(data)
    assert pipe.task.labels == [*nf.load(classifier).task.labels, "atm"]
    assert pipe.evaluate(data)["accuracy"] == 100
    assert accuracy(pipe, TOPICS) > 90


def test_plenty_of_every_label_fine_tunes_the_whole_model(go_on, classifier):
    pipe = go_on(rows({**TOPICS, "atm": "k"}, 8))
    assert pipe.task.labels[-1] == "atm"
    assert accuracy(pipe, {**TOPICS, "atm": "k"}) > 90
    before, after = nf.load(classifier).model.weights(), pipe.model.weights()
    assert any((before[name] != after[name]).any() for name in before if name.startswith("encoder"))


def test_other_labels_are_a_new_job_unless_they_are_to_be_kept(go_on, tmp_path):
    data = rows({"yes": "c", "no": "f"}, 5)
    assert go_on(data).task.labels == ["no", "yes"]
    assert len(go_on(data, keep_labels=True, overwrite=True).task.labels) == 7
    assert go_on(rows(but("pin"), 5), keep_labels=False, overwrite=True).task.labels == sorted(but("pin"))


def test_one_shared_catch_all_or_a_numbering_is_a_question(go_on, tmp_path):
    with pytest.raises(nf.InputError, match=r"only other\. --keep-labels"):
        go_on(rows({"spam": "c", "other": "o"}, 5))
    make(tmp_path / "numbers", "Bert", "ForSequenceClassification", id2label={i: str(i) for i in range(5)})
    with pytest.raises(nf.InputError, match=r"numbered anew\. --keep-labels"):
        go_on(rows({"0": "c", "1": "f"}, 5), from_=tmp_path / "numbers")
    assert len(go_on(rows({"1": "c", "4": "f"}, 5), from_=tmp_path / "numbers").task.labels) == 5


def test_a_checkpoints_classifier_of_pairs_is_corrected_through_an_adapter(go_on, tmp_path):
    labels = ["entailment", "neutral", "contradiction"]
    make(tmp_path / "nli", "Bert", "ForSequenceClassification", id2label=dict(enumerate(labels)))
    data = [("a b", "c d", "NEUTRAL"), ("e f", "g", "Entailment")]
    go_on(data, from_=tmp_path / "nli", lora=2, out=tmp_path / "adapter")
    pipe = go_on([("z z", "y", "unrelated")], from_=tmp_path / "adapter")
    assert nf.load(tmp_path / "adapter").predict([row[:2] for row in data]) == ["neutral", "entailment"]
    assert pipe.task.labels == [*labels, "unrelated"]
    assert pipe.predict([("z z", "y")]) == ["unrelated"]


def test_a_correction_that_is_fine_tuned_resumes_exactly(classifier, tmp_path, monkeypatch):
    data = rows({"card": "k", "atm": "u"}, 5)
    assert_resumes_exactly(
        "classify", data, tmp_path, monkeypatch, from_=classifier, epochs=1, keep_start=False
    )
    assert tomllib.loads((tmp_path / "broken/run.toml").read_text())["rehearse"]


def test_a_model_of_several_labels_is_corrected_by_rows_that_have_one(go_on, tmp_path):
    both = [
        (f"{a} {b}", [x, y]) for (a, x), (b, y) in zip(rows(TOPICS, 20), rows(TOPICS, 20)[::-1], strict=True)
    ]
    single = [(text, [label]) for text, label in rows(TOPICS, 20) + rows({"pin": "k"}, 20)]
    base = nf.train("classify", both + single, out=tmp_path / "base", epochs=10, **SHAPE)
    pipe = go_on(rows({"atm": "k"}, 10), from_=tmp_path / "base")
    assert all("atm" in labels for labels in pipe.predict([text for text, _ in rows({"atm": "k"}, 10)]))
    texts = [text for text, _ in rows(TOPICS, 20, seed=9)]
    assert np.mean([a == b for a, b in zip(pipe.predict(texts), base.predict(texts), strict=True)]) > 0.9


@pytest.mark.parametrize("options", [{}, {"keep_start": False}])
@pytest.mark.parametrize("kind", ["PER", "DRUG"])
def test_a_tagger_learns_a_type_and_keeps_those_that_the_data_leaves_unmarked(kind, options, go_on, tagger):
    people = {"p": "PER"} if kind == "PER" else {}
    pipe = go_on(sentences({"k": kind, "l": None, **people}, 10), "tag", from_=tagger, **options)
    assert pipe.evaluate(sentences({"p": "PER", "l": "LOC", "k": kind}, 30, seed=9))["f1"] > 90


def test_the_ids_of_a_stopped_run_do_not_decide_what_a_rehearsal_holds_out(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 256)  # so that the ids are cached
    data = tmp_path / "data.tsv"
    data.write_text("".join(f"{text}\t{label}\n" for text, label in rows(TOPICS, 60)))
    options = {"from_": classifier, "steps": 6, "progress": False}
    with monkeypatch.context() as patch:
        interrupt_at(patch, 3)
        with pytest.raises(KeyboardInterrupt):
            nf.train("classify", data, out=tmp_path / "used", folds=1, **options)
    assert (tmp_path / "used" / cache.CACHE).exists()

    for name in ("used", "new"):
        nf.train("classify", data, out=tmp_path / name, rehearse=True, overwrite=True, **options)
    assert history(tmp_path / "used") == history(tmp_path / "new")
