import json
import shutil

import pytest

import numbaformer as nf
from numbaformer.text.demo_sentences import sentence_pairs

PAIRS = sentence_pairs()[:480]
TRAIN, UNSEEN = [pair for i, pair in enumerate(PAIRS) if i % 13], PAIRS[::13]
SOURCES = [source for source, _ in UNSEEN]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    nf.train("translate", TRAIN, out=folder, width=32, layers=1, steps=500, lr=1e-2, dropout=0, max_length=40)
    return folder


@pytest.fixture(scope="module")
def pipe(folder):
    return nf.load(folder)


@pytest.mark.parametrize("beams", [1, 4])
def test_a_trained_model_translates_sentences_that_it_never_saw(pipe, beams):
    scores = pipe.evaluate(UNSEEN, beams=beams)
    assert scores.keys() == {"bleu", "chrf", "signature"}
    assert 85 < scores["bleu"] <= 100


def test_predictions_keep_their_order_and_blank_lines_and_ignore_their_batch(pipe):
    texts = [SOURCES[3], "", "🙂 </s>", " ", SOURCES[0]]
    found = pipe.predict(texts, beams=3)
    assert found == [pipe.predict([text], beams=3)[0] for text in texts]
    assert found[1] == found[3] == ""
    assert pipe.predict([]) == []


def test_sampling_follows_its_seed(pipe):
    first, again, other = (pipe.predict(SOURCES, temperature=2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_line_over_the_limit_is_refused_and_a_cut_translation_is_reported(pipe, caplog):
    with pytest.raises(nf.InputError, match=r"line 2\. The model reads at most 40 tokens"):
        pipe.predict(["I work.", "work " * 50])
    pipe.predict(["", "I work."], max_new_tokens=1)
    assert "Line 2: The translation is unfinished" in caplog.text


def test_a_copy_and_an_export_translate_as_the_original_does(pipe, tmp_path):
    pipe.save(tmp_path / "copy")
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    for name in ("copy", "onnx"):
        assert nf.load(tmp_path / name).predict(SOURCES, beams=3) == pipe.predict(SOURCES, beams=3)
    with pytest.raises(nf.InputError, match="ONNX export"):
        nf.load(tmp_path / "onnx").save(tmp_path / "other")


def test_a_folder_that_holds_a_model_is_never_overwritten(pipe, folder, tmp_path):
    pipe.save(tmp_path)
    before = {file: file.read_bytes() for place in (folder, tmp_path) for file in place.iterdir()}
    for attempt in (
        lambda: pipe.save(folder),
        lambda: nf.train("translate", TRAIN, out=folder, steps=1),
        lambda: nf.train("translate", TRAIN, out=tmp_path, steps=1, resume=True),
    ):
        with pytest.raises(nf.InputError, match="already holds a model"):
            attempt()
    assert before == {file: file.read_bytes() for place in (folder, tmp_path) for file in place.iterdir()}


def test_a_tokenizer_can_come_from_a_file(pipe, folder, tmp_path):
    other = nf.train(
        "translate", UNSEEN, out=tmp_path, steps=1, layers=1, tokenizer=folder / "tokenizer.json"
    )
    assert other.tokenizer.encode_batch(SOURCES) == pipe.tokenizer.encode_batch(SOURCES)


def test_a_missing_gpu_is_reported_before_any_file_is_written(tmp_path, monkeypatch):
    def no_gpu(device, precision):
        raise nf.DeviceError("there is no GPU")

    monkeypatch.setattr("numbaformer.kernels._open", no_gpu)
    with pytest.raises(nf.DeviceError):
        nf.train("translate", TRAIN, out=tmp_path / "run", device="cuda")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("config.json", lambda data: data[:20], "not valid JSON"),
        (
            "config.json",
            lambda data: json.dumps({**json.loads(data), "format_version": 9}).encode(),
            "format 9",
        ),
        ("config.json", lambda data: b'{"name": "other"}', "names no task and no model_type"),
        ("model.safetensors", lambda data: data[:-9], "model.safetensors"),
        ("tokenizer.json", lambda data: b"{}", "not a tokenizer"),
    ],
)
def test_a_damaged_folder_names_the_file(folder, tmp_path, name, change, cause):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / name).write_bytes(change((copy / name).read_bytes()))
    with pytest.raises(nf.InputError, match=cause):
        nf.load(copy)


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ("I work.", {}, "list of texts"),
        (["I work.", None], {}, r"texts\[1\]"),
        (["I work."], {"beam": 2}, "no option 'beam'"),
        (["I work."], {"max_new_tokens": 0}, "max_new_tokens"),
    ],
)
def test_a_bad_call_of_predict_names_its_cause(pipe, texts, options, cause):
    with pytest.raises(nf.InputError, match=cause):
        pipe.predict(texts, **options)


def test_a_paragraph_is_translated_a_sentence_at_a_time_onto_one_line(pipe):
    sentences = [source for source, _ in TRAIN[:400:100]]
    assert pipe.predict([" ".join(sentences)]) == ["".join(pipe.predict(sentences))]
    assert pipe.predict([" ".join(sentences)], split=False) != pipe.predict([" ".join(sentences)])
