import json
import shutil
from itertools import permutations

import numpy as np
import pytest
import torch
import transformers

import numbaformer as nf
from numbaformer.recipes.student import choose_shape
from tests.pretrained.checkpoints import make
from tests.tasks.little_data import SMALL, TOPICS, labelled, rated, readme_program, topical

QUICK = {"copies": 300, "steps": 150, "precision": "float32", "progress": False}
TEACHER = SMALL | {"width": 64, "ffn_width": 256, "layers": 4, "steps": 80, "lr": 2e-3}


def words(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(list("abcdefghij"), random.integers(2, 7))) for _ in range(count)]


def comparison(folder):
    return json.loads((folder / "distillation.json").read_text())


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    nf.train(
        "classify",
        labelled(90),
        valid=labelled(30, 3),
        out=(folder := tmp_path_factory.mktemp("teacher")),
        **TEACHER,
    )
    return folder


@pytest.fixture(scope="module")
def texts():
    return [f"{first} {text}" for first in "uvwxyz" for text, _ in labelled(60, 1)]


def test_the_command_makes_an_ordinary_small_model_and_compares_the_two(command, classifier, texts, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(texts), "utf-8")
    (tmp_path / "test.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in labelled(30, 2)), "utf-8")
    done = command(
        "distil", classifier, *["texts.txt", "--out", "small", "--valid", "test.tsv", "--steps", "100"]
    )
    assert done.status == 0, done.errors
    assert "texts are too few" in done.errors
    assert "No such student is 10 times as fast" in done.errors
    assert all(name in done.output for name in ("accuracy", "megabytes", "texts a second", "agreement"))

    found, student = comparison(tmp_path / "small"), nf.load("small")
    assert found["student"]["accuracy"] == student.evaluate("test.tsv")["accuracy"] == 100
    assert found["student"]["megabytes"] < found["teacher"]["megabytes"] / 5
    assert readme_program(student, tmp_path / "onnx")("u f f") == "fees"
    nf.train("classify", labelled(30), from_="small", out="tuned", steps=2, progress=False)
    assert "already holds a model" in command("distil", classifier, "texts.txt", "--out", "small").errors


@pytest.mark.parametrize("start", ["teacher", "scratch"])
def test_a_scorers_student_gives_scores_on_its_scale(start, tmp_path):
    teacher = nf.train("score", rated(200), out=tmp_path / "teacher", **TEACHER)
    texts, unseen = ([text for text, _ in rated(count, seed)] for count, seed in ((300, 1), (40, 2)))
    student = nf.distil(teacher, texts, out=tmp_path / "student", speedup=1.5, start=start, **QUICK)
    assert np.std(teacher.predict(unseen)) > 50
    np.testing.assert_allclose(student.predict(unseen), teacher.predict(unseen), atol=20)


def test_a_student_gives_several_labels_as_its_teacher_does(tmp_path):
    teacher = nf.train("classify", topical(200), out=tmp_path / "teacher", **TEACHER)
    student = nf.distil(teacher, [text for text, _ in topical(300, 1)], out=tmp_path / "student", **QUICK)
    assert student.predict(["u v c f", "x y", "w w 好"]) == [["card", "fees"], [], ["好"]]


def test_a_student_rejects_what_its_teacher_does_though_it_learned_from_such_texts(classifier, tmp_path):
    usual = [f"{first} {TOPICS[name]} {TOPICS[name]}" for first in "uvwxyz" for name in TOPICS]
    odd = [" ".join(each) for each in permutations("cf好")]
    texts = [*usual, *odd, *(" ".join([*text.split()[1:], text[0]]) for text in usual), "c c", "f f", "好 好"]
    teacher = nf.load(classifier)
    nf.distil(teacher, texts, out=tmp_path, **QUICK)
    for pipe in (teacher, nf.load(tmp_path)):
        assert pipe.predict(odd, reject="other") == ["other"] * 6
        assert pipe.predict(usual, reject="other").count("other") <= 3


def test_a_taggers_student_finds_its_entities(tmp_path):
    tags = {"a": "B-first", "b": "B-second"}
    lines = ["".join(f"{word}\t{tags.get(word, 'O')}\n" for word in text.split()) for text in words(100)]
    (tmp_path / "tags.conll").write_text("\n".join(lines))
    teacher = nf.train("tag", tmp_path / "tags.conll", out=tmp_path / "teacher", **TEACHER)
    nf.distil(teacher, words(200, 1), out=tmp_path / "student", **QUICK)
    [found] = nf.load(tmp_path / "student").predict(["c a d b"])
    assert [(each["text"], each["type"]) for each in found] == [("a", "first"), ("b", "second")]
    assert comparison(tmp_path / "student")["agreement"] == {"measure": "f1", "value": 100, "texts": 20}


def test_an_embedders_student_keeps_its_cosines(tmp_path):
    make(tmp_path / "teacher", "Roberta", "Model", hidden_size=48)
    student = nf.distil(tmp_path / "teacher", words(300), out=tmp_path / "student", **QUICK | {"steps": 250})
    found = [pipe.embed(words(30, 1)) for pipe in (nf.load(tmp_path / "teacher"), student)]
    assert [each.shape[1] for each in found] == [48, 32]
    units = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in found]
    assert np.corrcoef([(each @ each.T)[np.triu_indices(30, 1)] for each in units])[0, 1] > 0.85


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert", "ModernBert"])
def test_transformers_loads_a_student_that_has_its_teachers_layers(family, tmp_path):
    make(tmp_path / "teacher", family, "ForSequenceClassification")
    pairs = list(zip(words(60), words(60, 1), strict=True))
    options = QUICK | {"steps": 2, "copies": 20, "start": "teacher"}
    student = nf.distil(tmp_path / "teacher", pairs, out=tmp_path / "student", **options)
    nf.load(tmp_path / "student").to_transformers(tmp_path / "theirs")

    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "theirs").eval()
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs")("a b", "j", return_tensors="pt")
    with torch.no_grad():
        expected = theirs(**inputs).logits.softmax(1)[0]
    assert theirs.config.num_hidden_layers == 1
    found = student.predict_details([("a b", "j")])[0]["probabilities"]
    np.testing.assert_allclose(list(found.values()), expected, atol=1e-5)


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    pairs = [(text, text[0].upper()) for text in words(300)]
    options = TEACHER | {"layers": 2, "decoder_layers": 2, "steps": 150, "max_length": 64}
    return nf.train("translate", pairs, out=tmp_path_factory.mktemp("translator"), **options)


@pytest.mark.parametrize("start", ["teacher", "scratch"])
def test_a_translators_student_learns_what_its_teacher_writes(start, translator, tmp_path, caplog):
    options = {"start": start, "steps": 200, "lr": 3e-3, "copies": 50, "progress": False}
    student = nf.distil(translator, [*words(400, 1), "a b " * 100], out=tmp_path, **options)
    assert "Left out 1 text(s) of over 64 tokens" in caplog.text
    assert student.model.config.decoder_layers == 1
    assert student.predict(["c a b", "h i"]) == ["C", "H"]


@pytest.mark.parametrize("kind", [("T5", "ForConditionalGeneration"), ("Marian", "MTModel")])
def test_transformers_translates_as_a_checkpoints_student_does(kind, tmp_path):
    make(tmp_path / "teacher", *kind)
    nf.train(
        "translate",
        [(text, text[0] * 2) for text in words(80)],
        from_=tmp_path / "teacher",
        out=tmp_path / "tuned",
        steps=60,
        lr=0.01,
        progress=False,
    )
    student = nf.distil(
        tmp_path / "tuned", words(50), out=tmp_path / "student", start="teacher", steps=2, progress=False
    )
    nf.load(tmp_path / "student").to_transformers(tmp_path / "theirs")

    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "theirs").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs")
    written = theirs.generate(**tokenizer("a b c", return_tensors="pt"), max_new_tokens=6, num_beams=1)
    expected = tokenizer.decode(written[0], skip_special_tokens=True)
    assert student.predict(["a b c"], max_new_tokens=6, beams=1) == [expected]
    assert theirs.config.vocab_size < 270


def test_a_stopped_run_resumes_to_the_same_student(classifier, texts, tmp_path, monkeypatch):
    options = QUICK | {"steps": 45}
    whole = nf.distil(classifier, texts, out=tmp_path / "whole", **options)
    accumulate = nf.Trainer.accumulate
    with monkeypatch.context() as patch:
        patch.setattr(
            nf.Trainer,
            "accumulate",
            lambda t, *more: 1 / 0 if t.optimiser.steps == 40 else accumulate(t, *more),
        )
        with pytest.raises(ZeroDivisionError):
            nf.distil(classifier, texts, out=tmp_path / "broken", **options)
    shutil.copytree(tmp_path / "broken", tmp_path / "copy")
    with pytest.raises(nf.InputError, match="other data"):
        nf.distil(classifier, texts[:-200], out=tmp_path / "copy", resume=True, **options)
    with pytest.raises(nf.InputError, match=r"has speedup = 10\.0"):
        nf.distil(classifier, texts, out=tmp_path / "copy", resume=True, speedup=2, **options)
    resumed = nf.distil(classifier, texts, out=tmp_path / "broken", resume=True, **options)
    np.testing.assert_equal(resumed.model.weights(), whole.model.weights())


def test_the_teacher_is_left_as_it_was_and_a_poor_student_gets_a_warning(classifier, texts, tmp_path, caplog):
    teacher, seen = nf.load(classifier), []
    before = teacher.predict_details(texts)
    nf.distil(teacher, texts, out=tmp_path / "good", valid=iter(labelled(30)), callback=seen.append, steps=60)
    assert teacher.predict_details(texts) == before
    assert len(seen) == 60
    assert comparison(tmp_path / "good")["difference"]["rows"] == 30
    assert "often differs" not in caplog.text
    nf.distil(teacher, texts, out=tmp_path / "poor", **QUICK | {"steps": 3, "lr": 100})
    assert "often differs" in caplog.text


def test_a_teacher_with_a_layer_of_its_own_gets_a_narrow_student(classifier, texts, tmp_path):
    teacher = nf.load(classifier)
    teacher.model.encoder.blocks.append(nf.nn.LayerNorm(64))
    options = QUICK | {"steps": 2, "speedup": 1.2}
    student = nf.distil(teacher, texts, out=tmp_path / "narrow", **options)
    assert student.model.config.scale_embeddings != teacher.model.config.scale_embeddings
    with pytest.raises(nf.InputError, match="cannot keep layers of your own"):
        nf.distil(teacher, texts, out=tmp_path / "shallow", start="teacher", **options)


def test_texts_that_the_teacher_cannot_spell_are_refused(tmp_path):
    make(tmp_path / "teacher", "Bert", "ForSequenceClassification")
    with pytest.raises(nf.InputError, match="cannot read most of these texts"):
        nf.distil(tmp_path / "teacher", [chr(0xAC00 + i) * 3 for i in range(60)], out=tmp_path / "student")


def test_the_teachers_folder_is_never_overwritten(classifier, texts):
    with pytest.raises(nf.InputError, match=r"distil reads .* cannot be overwritten"):
        nf.distil(classifier, texts, out=classifier, overwrite=True)
    with pytest.raises(nf.InputError, match="started by train"):
        nf.distil(classifier, texts, out=classifier, resume=True)


def test_the_shape_follows_the_speedup():
    minilm = nf.Config(vocab_size=30522, width=384, heads=12, ffn_width=1536, decoder_layers=0)
    shapes = [choose_shape(minilm, 5000, speedup, None, translates=False) for speedup in (2, 3, 5, 10, 20)]
    assert [shape.start for shape in shapes] == ["teacher", "teacher", "scratch", "scratch", "scratch"]
    assert [shape.config.encoder_layers for shape in shapes[:2]] == [3, 2]
    assert sorted(shapes, key=lambda shape: shape.speedup) == shapes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": ["u c c"] * 500}, "1 different text.s. are too few"),
        ({"texts": [1, 2]}, "not a string"),
        ({"texts": "missing.txt"}, "missing.txt"),
        ({"speedup": 1}, "speedup must be a number above 1"),
        ({"start": "warm"}, "start must be one of"),
        ({"width": 64}, "width does not apply to distil"),
        ({"learning_rate": 0.1}, "did you mean lr"),
        ({"prefix": "query: "}, "prefix is for a translator"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(options, message, classifier, texts, tmp_path):
    with pytest.raises(nf.InputError, match=message):
        nf.distil(classifier, out=tmp_path / "student", **{"texts": texts} | options)
    assert not (tmp_path / "student").exists()


def test_a_language_model_is_refused(tmp_path):
    make(tmp_path / "teacher", "GPT2", "LMHeadModel")
    with pytest.raises(nf.InputError, match="this model's task is lm"):
        nf.distil(tmp_path / "teacher", words(100), out=tmp_path / "student")
