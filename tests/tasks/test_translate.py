import pytest

import numbaformer as nf
from numbaformer.pipeline.plan import plan as make_plan
from numbaformer.tasks.translate import Translate, score
from numbaformer.text.demo_sentences import sentence_pairs
from numbaformer.training.settings import Settings

PAIRS = sentence_pairs()


def plan(pairs, valid=None, **options):
    return make_plan(Translate, pairs, valid, Settings(**options))


def test_the_hyperparameters_follow_the_size_of_the_data():
    tiny = Translate.presets["tiny"]
    large = plan([(source, target * 20) for source, target in PAIRS * 2], epochs=10).settings
    small = plan(PAIRS[::10], epochs=30).settings
    assert (large.batch_tokens, large.lr, large.dropout) == (tiny.batch_tokens, tiny.lr, 0.1)
    assert small.vocab_size < large.vocab_size
    assert small.batch_tokens < large.batch_tokens
    assert small.warmup < large.warmup
    assert small.lr < large.lr
    assert small.dropout > large.dropout


def test_what_the_user_sets_is_kept():
    chosen = {"lr": 0.5, "warmup": 0, "dropout": 0.0, "batch_size": 7, "vocab_size": 333, "layers": 1}
    settings = plan(PAIRS[:200], **chosen).settings
    assert {name: getattr(settings, name) for name in chosen} == chosen
    assert settings.batch_tokens is None


def test_a_seeded_share_is_held_out_and_the_user_is_told():
    first, again, other = (plan(PAIRS[:200], seed=seed) for seed in (0, 0, 1))
    assert (len(first.dataset.train), len(first.dataset.valid)) == (190, 10)
    assert first.dataset.valid.digest() == again.dataset.valid.digest() != other.dataset.valid.digest()
    assert "Held out 10" in first.notes[1]


def test_a_held_out_rows_copies_are_left_out_unless_they_are_many():
    twice = plan(PAIRS[:200] * 2)
    train, valid = ({tuple(map(int, target)) for target in part.targets} for part in twice.dataset[:2])
    assert len(twice.dataset.train) == 2 * len(train) == 2 * (200 - len(valid))
    assert not train & valid
    assert "Left out the copies of those pairs" in twice.notes[2]

    often = plan(PAIRS[:10] * 20)
    assert len(often.dataset.train) == 190
    assert "Many copies of 10 of the held-out pairs" in often.notes[2]
    assert len(plan(PAIRS[:1] * 3).dataset.train) == 2


def test_a_run_from_before_copies_were_dropped_resumes_with_its_split(tmp_path):
    data, small = PAIRS[:40] * 3, {"width": 16, "heads": 2, "layers": 1, "progress": False}
    nf.train("translate", data, out=tmp_path, steps=1, drop_copies=False, **small)
    saved = tmp_path / "run.toml"
    saved.write_text(saved.read_text().replace("drop_copies = false", ""))
    nf.train("translate", data, out=tmp_path, steps=2, resume=True, progress=False)
    with pytest.raises(nf.InputError, match="data"):
        nf.train("translate", data, out=tmp_path, steps=3, resume=True, drop_copies=True)


def test_pairs_that_are_left_out_are_reported_by_line(caplog):
    pairs = [*PAIRS[:20], ("work " * 50, "工作"), ("Alone.", "")]
    assert len(plan(pairs, PAIRS[:2], max_length=30).dataset.train) == 20
    assert "line 21 of the training data: longer than --max-length 30" in caplog.text
    assert "line 22 of the training data: one side is empty" in caplog.text
    with pytest.raises(nf.InputError, match="every training pair is longer"):
        plan(pairs, max_length=2)


def test_the_output_limit_allows_for_a_language_that_needs_many_more_tokens():
    pairs = [(chinese, english * 2) for english, chinese in PAIRS[::20]]
    made = plan(pairs, tokenizer="characters")
    limits = [made.task.length_ratio * len(ids) + 10 for ids in made.dataset.train.inputs]
    assert made.task.length_ratio > 2
    assert (made.dataset.train.predictions <= limits).all()


@pytest.mark.parametrize(
    ("translation", "reference", "words"),
    [
        ("我们今天为什么要去公司工作？", "我们明天为什么要去公司工作？", "zh"),
        ("わたしはきょう学校へ行きます。", "わたしはきのう学校へ行きます。", "char"),
        ("Wir gehen heute alle gern in die Stadt.", "Wir gehen heute alle gern in die Schule.", "13a"),
    ],
)
def test_bleu_is_high_for_a_near_miss_in_any_script(translation, reference, words):
    scores = score([translation], [reference])
    assert 60 < scores["bleu"] < 100
    assert f"tok:{words}" in scores["signature"]


@pytest.mark.parametrize(
    ("source", "language"),
    [("We work.", "en"), ("Am 3. Mai arbeiten wir.", "de"), ("We work. You sing.", None)],
)
def test_lines_are_cut_into_sentences_as_the_training_sources_were(source, language):
    assert plan([(source, "工作")] * 20).task.sentence_language == language
