"""What planning reads, says and keeps, with no training."""

import errno
import os
import threading
import tracemalloc
import unicodedata
from types import SimpleNamespace

import numpy as np
import pytest

from numbaformer import InputError
from numbaformer.data import cache, lines, loader, spool, table
from numbaformer.pipeline import tokenising
from numbaformer.pipeline.plan import plan as make_plan
from numbaformer.tasks import get_task, mlm
from numbaformer.text import packing
from numbaformer.text.demo_sentences import sentence_pairs
from numbaformer.text.tokenizer import Tokenizer
from numbaformer.training.display import Display
from numbaformer.training.examples import Examples
from numbaformer.training.settings import Settings

PAIRS = sentence_pairs()[::20]
SMALL = Settings(width=8, heads=2, ffn_width=8, layers=1, max_length=32)
CACHED = ["translate", "lm", "mlm"]


def plan(task, data, folder=None, valid=None, **options):
    return make_plan(get_task(task), data, valid, SMALL.updated(options), folder)


def written(path, pairs):
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), "utf-8")
    return path


def identity(made):
    return (
        made.dataset.train.digest(),
        made.dataset.valid.digest(),
        made.task.tokenizer.to_json(),
        made.settings,
    )


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 256)
    monkeypatch.setattr(loader, "_ITEMS_AT_ONCE", 50)
    return written(tmp_path / "corpus.tsv", [*PAIRS, ("Alone.", "")])


@pytest.mark.parametrize("task", CACHED)
def test_a_second_plan_maps_the_cache_and_neither_tokenises_nor_writes(task, corpus, monkeypatch, caplog):
    folder, in_memory = corpus.parent / "new" / "run", plan(task, corpus)
    caplog.clear()
    first = plan(task, corpus, folder)
    warned, made_at = caplog.messages, folder.stat().st_mtime_ns
    assert os.listdir(folder) == [cache.CACHE]
    monkeypatch.setattr(cache, "Writer", None)
    for settings in (SMALL, first.settings):  # another rank's, and those that a resumed run has saved
        caplog.clear()
        again = make_plan(get_task(task), corpus, None, settings, folder)
        assert identity(again) == identity(first) == identity(in_memory)
        assert (again.notes[:2], caplog.messages) == (first.notes[:2], warned)
    assert folder.stat().st_mtime_ns == made_at


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 1},
        {"max_length": 7},
        {"vocab_size": 400},
        {"tokenizer": "characters"},
        {"columns": "2,1"},
        {"header": True},
        {"valid": "corpus.tsv"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_cache_does_not_serve_other_settings(options, corpus, monkeypatch):
    monkeypatch.chdir(corpus.parent)
    before = identity(plan("translate", corpus, corpus.parent / "run"))
    after = identity(plan("translate", corpus, corpus.parent / "run", **options))
    assert before[0] != after[0]
    assert after == identity(plan("translate", corpus, **options))


@pytest.mark.parametrize("fault", ["other data", "cut short", "a changed id", "empty"])
def test_a_stale_or_damaged_cache_is_made_again(fault, corpus):
    folder = corpus.parent / "run"
    plan("translate", corpus, folder)
    data, times = (folder / cache.CACHE).read_bytes(), corpus.stat()
    if fault == "other data":  # of the same size and date
        corpus.write_bytes(corpus.read_bytes().replace(b"work", b"walk"))
        os.utime(corpus, ns=(times.st_atime_ns, times.st_mtime_ns))
    else:
        damaged = {
            "cut short": data[:-100],
            "a changed id": data[:1500] + b"\xff" + data[1501:],
            "empty": b"",
        }
        (folder / cache.CACHE).write_bytes(damaged[fault])
    (folder / ".numbaformer-99999999-0123abcd.partial").write_bytes(b"left by a kill")
    assert identity(plan("translate", corpus, folder)) == identity(plan("translate", corpus))
    assert os.listdir(folder) == [cache.CACHE]


def test_a_failed_plan_and_a_full_disk_leave_no_file(corpus, monkeypatch):
    def fill(*_):
        yield b"a part"
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = corpus.parent / "run"
    with pytest.raises(InputError, match="every training pair is longer"):
        plan("translate", corpus, folder, max_length=2)
    assert os.listdir(corpus.parent) == [corpus.name]
    monkeypatch.setattr(cache.Writer, "_parts", fill)
    with pytest.raises(InputError, match=r"corpus.cache: No space left"):
        plan("translate", corpus, folder)
    assert os.listdir(folder) == []


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes here")
def test_a_pipe_is_read_once(corpus):
    os.mkfifo(pipe := corpus.with_name("pipe.tsv"))
    threading.Thread(target=pipe.write_bytes, args=[corpus.read_bytes()], daemon=True).start()
    assert identity(plan("translate", pipe, corpus.parent / "run")) == identity(plan("translate", corpus))


@pytest.mark.parametrize("task", CACHED)
def test_the_digest_is_that_of_the_examples_one_by_one(task, corpus, monkeypatch):
    monkeypatch.setattr("numbaformer.data.packed._HASHED_AT_ONCE", 7)
    train = plan(task, corpus, max_length=16).dataset.train
    listed = Examples(
        list(train.inputs), train.targets and list(train.targets), train.predictions, train.tokens
    )
    assert train.digest() == listed.digest()


@pytest.mark.parametrize("task", CACHED)
def test_memory_does_not_follow_the_size_of_the_corpus(task, corpus, monkeypatch):
    for module in (lines, cache):
        monkeypatch.setattr(module, "BLOCK", 4096)
    monkeypatch.setattr(table, "_HEAD", 50)
    monkeypatch.setattr(tokenising, "_SAMPLE", 4000)
    monkeypatch.setattr(mlm, "_DRAWN_WHOLE", 0)
    monkeypatch.setattr("numbaformer.tasks.lm._STRETCH", 2000)
    valid, peaks, sizes = written(corpus.with_name("valid.tsv"), PAIRS[:5]), [], []
    for times in (1, 1, 12):  # the first loads the libraries
        written(corpus, [(source * 4, target) for source, target in PAIRS * times])
        tracemalloc.start()
        made = plan(task, corpus, corpus.parent / f"run{len(peaks)}", valid, max_length=128, batch_size=4)
        next(made.dataset.train.updates(made.settings))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        sizes.append(corpus.stat().st_size)
    assert peaks[2] - peaks[1] < (sizes[2] - sizes[1]) / 2


def test_a_large_corpus_gets_its_vocabulary_from_a_seeded_sample_of_all_of_it(corpus, monkeypatch):
    monkeypatch.setattr(tokenising, "_SAMPLE", 2000)
    written(corpus, [*PAIRS, *[("zebra", "斑马")] * 200])
    first, again, other = (plan("translate", corpus, valid=corpus, seed=seed) for seed in (0, 0, 1))
    assert first.task.tokenizer.to_json() == again.task.tokenizer.to_json() != other.task.tokenizer.to_json()
    assert len(first.task.tokenizer.encode("zebra", special_tokens=False)) == 1


def test_a_large_corpus_is_masked_anew_each_epoch_and_alike_on_resuming(corpus, monkeypatch):
    monkeypatch.setattr(mlm, "_DRAWN_WHOLE", 0)
    made = plan("mlm", corpus, batch_size=8, accumulate=2)
    updates = made.dataset.train.updates(made.settings)
    fourth = [next(updates) for _ in range(4)][-1]
    assert [b.inputs for b in fourth] == [
        b.inputs for b in next(made.dataset.train.updates(made.settings, 3))
    ]
    (inputs, targets), (other, _) = (made.dataset.train.draw(np.random.default_rng(seed)) for seed in (0, 1))
    assert inputs[:20] != other[:20]
    for i in range(20):
        restored = np.where(targets[i] >= 0, targets[i], inputs[i])
        assert made.task.tokenizer.decode(restored) == made.task.tokenizer.decode(
            made.dataset.train.inputs[i]
        )


@pytest.mark.parametrize("template", ["sentences", "encoder", "stream"])
@pytest.mark.parametrize("size", [40, 400])
def test_remembered_words_give_the_librarys_ids(template, size, monkeypatch):
    monkeypatch.setattr(packing, "_REMEMBERED", 10)
    tokenizer = Tokenizer.learn([text for pair in PAIRS for text in pair], size, template=template)
    texts = ["", " ", "We  work.\n\n here ", "a </s> [SEP]\tb", "我们😀工作。", "\u00a0é\u2028\r", *PAIRS[3]]
    packer = packing.Packer(tokenizer)
    for special in (True, False):
        expected = tokenizer.encode_batch(texts, special_tokens=special)
        ids, lengths = packer.pack(texts, special_tokens=special)
        assert [each.tolist() for each in np.split(ids, lengths.cumsum()[:-1])] == expected
    assert tokenizer.end_id not in ids


ACCENTED = {
    "translate": "Zoë läuft\tüber\n",
    "lm": "Zoë läuft über die Straße\n",
    "mlm": "Zoë läuft\n",
    "classify": "Zoë läuft\tschön\nJürgen läuft\tübel\n",
    "tag": "Zoë\tB-Mädchen\nläuft\tO\n\n",
}


class Listener:
    """An engine that stops at the ids that it is first given."""

    vocab_size, rows_at_once = 1000, 512

    def batch_scale(self, tokens):
        return 1

    def for_each_batch(self, work, batches):
        work(self, *batches)

    def __getattr__(self, name):
        def listen(*arguments, **_):
            raise InterruptedError(repr(arguments))

        return listen


@pytest.mark.parametrize("task", ACCENTED)
def test_decomposed_accents_train_and_predict_as_composed_ones(task, tmp_path, monkeypatch):
    monkeypatch.setattr("numbaformer.tasks.lm.complete", lambda engine, *ids, **_: engine.listen(ids))
    monkeypatch.setattr("numbaformer.tasks.translate.complete", lambda engine, *ids, **_: engine.listen(ids))
    found = []
    for form in ("NFC", "NFD"):
        (tmp_path / "data").write_text(unicodedata.normalize(form, ACCENTED[task] * 6), "utf-8")
        made = plan(task, tmp_path / "data")
        with pytest.raises(InterruptedError) as heard:
            made.task.predict(Listener(), [unicodedata.normalize(form, "Zoë läuft [MASK]")], [1])
        found.append((identity(made), made.task.describe(), str(heard.value)))
    assert found[0] == found[1]


def test_an_entitys_offsets_are_in_the_text_as_it_was_typed(tmp_path):
    (tmp_path / "data").write_text(ACCENTED["tag"] * 6, "utf-8")
    task, text = plan("tag", tmp_path / "data").task, unicodedata.normalize("NFD", "Zoë läuft")
    always_b = SimpleNamespace(
        batch_scale=lambda _: 1,
        logits=lambda _, chosen: np.tile(np.float32([0, 1, 0]), (chosen.sum(), 1)),
    )
    found = task.predict(always_b, [text], [1])[0]["prediction"]
    assert [(each["text"], each["start"], each["end"]) for each in found] == [
        (text[:4], 0, 4),
        (text[5:], 5, 11),
    ]


@pytest.mark.parametrize(
    ("task", "name", "text", "said"),
    [
        (
            "translate",
            "d.csv",
            "id,en,de\n" + "1,a,b\n" * 3 + "2,a,\n3," + "a " * 40 + ",b\n",
            "5 training pairs from d.csv. Columns: en, de. Unused: id. Left out 1: one side is empty. "
            "Left out 1: longer than --max-length 32.",
        ),
        (
            "classify",
            "d.csv",
            "text,label\na,[red]\nb, [RED]\nc,[red]\nd,$x$\ne,\n,$x$\n",
            "6 training rows from d.csv. Columns: text, label. Labels: [red] (3), $x$ (1). "
            "Left out 1: there is no label. Left out 1: there is no text.",
        ),
        (
            "tag",
            "d.txt",
            "A B-per\nL I-per\n\nR B-loc\nP B-loc\n",
            "2 training sentences from d.txt. Columns: 1, 2. Entities: loc (2), per (1).",
        ),
        ("lm", "d.txt", "one two\n\nthree\n", "3 training lines from d.txt."),
        (
            "mlm",
            "d.csv",
            "id,text\n1,one\n2,two\n",
            "2 training lines from d.csv. Columns: text. Unused: id.",
        ),
    ],
    ids=lambda value: value if value in ACCENTED else "",
)
def test_the_user_is_told_what_was_read(task, name, text, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    for note in plan(task, name, valid=name).notes[:2]:
        Display().note(note)
    expected = [f"Read {said}", f"Read {said}".replace("training", "validation")]
    assert capsys.readouterr().err.splitlines() == expected
