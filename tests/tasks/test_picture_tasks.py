"""classify, score and embed on pictures, from folders, tables and memory."""

import csv
import json
import logging
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import numbaformer as nf
from numbaformer.server.service import Service
from tests.pretrained import checkpoints
from tests.pretrained.pictures import COLOURS, make, photo, write_photos
from tests.server.clients import post, upload
from tests.training.test_resuming import KilledError, before_each_step, contents


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Two base models, two folders of photos, and a classifier."""
    home = tmp_path_factory.mktemp("pictures")
    make(home / "dino", "Dinov2", "Model")
    make(home / "vit", "ViT", "ForImageClassification")
    write_photos(home / "train")
    write_photos(home / "valid", each=4, seed=1)
    nf.train("classify", home / "train", from_=home / "dino", out=home / "colours", progress=False)
    return home


@pytest.fixture
def train(tmp_path):
    def train(task, data, out="run", **options):
        return nf.train(task, data, out=tmp_path / out, progress=False, **options)

    return train


def labelled(folder):
    return [(path, path.parent.name) for path in sorted(folder.rglob("*.png"))]


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def test_a_good_probe_is_kept_and_a_poor_one_is_tuned(home, train, caplog):
    pipe = nf.load(home / "colours")
    assert pipe.evaluate(home / "valid")["accuracy"] == 100
    paths = [path for path, _ in labelled(home / "valid")]
    np.testing.assert_array_equal(pipe.embed(paths), nf.load(home / "dino").embed(paths))

    caplog.set_level(logging.INFO, "numbaformer")
    train("classify", [(photo(i), "ab"[i % 2]) for i in range(60)], from_=home / "dino")
    assert "Cross-validating: fold 1" in caplog.text


def test_a_classifier_with_other_labels_gets_a_new_head_even_if_it_shares_one(home, train):
    pipe = train("classify", home / "train", from_=home / "vit")
    assert sorted(pipe.task.labels) == sorted(COLOURS)
    assert pipe.evaluate(home / "valid")["accuracy"] == 100


def test_python_takes_paths_folders_images_and_arrays(home):
    pipe, path = nf.load(home / "colours"), home / "valid/绿/0.png"
    image = Image.open(path)
    found = pipe.predict_details([path, str(path), image, image, np.asarray(Image.open(path))])
    assert {each["prediction"] for each in found} == {"绿"}
    assert np.ptp([each["confidence"] for each in found]) < 1e-6
    assert pipe.predict([home / "valid/red"]) == ["red"] * 4
    assert (pipe.predict([]), pipe.embed([]).shape) == ([], (0, 32))
    with pytest.raises(nf.InputError, match="give a list of pictures"):
        pipe.predict(path)
    with pytest.raises(nf.InputError, match=r"cannot read A warm film\."):
        pipe.predict([path, "A warm film."])


def test_the_tiny_preset_learns_from_nothing_in_memory_and_keeps_the_labels_type(home, train):
    numbers = {label: number for number, label in enumerate(COLOURS)}
    rows, valid = (
        [{"image": Image.open(path), "label": numbers[label]} for path, label in labelled(home / part)]
        for part in ("train", "valid")
    )
    pipe = train("classify", rows, valid=valid, epochs=4, layers=1)
    assert pipe.predict([row["image"] for row in valid]) == [row["label"] for row in valid]
    assert pipe.evaluate(valid)["accuracy"] == 100


def test_a_table_may_give_several_labels(home, train, tmp_path):
    rows = [(path, int(label != "blue"), int(label != "red")) for path, label in labelled(home / "train")]
    table = write_table(tmp_path / "tags.csv", [("photo", "warm", "cool"), *rows])
    train("classify", table, from_=home / "dino")
    found = nf.load(tmp_path / "run").predict([home / "valid" / label / "0.png" for label in COLOURS])
    assert list(map(sorted, found)) == [["warm"], ["cool", "warm"], ["cool"]]


def test_a_scorer_learns_from_a_table_whose_paths_start_from_its_folder(home, train, tmp_path):
    (tmp_path / "data/images").mkdir(parents=True)
    rows = [(f"e\u0301{level}.jpg", level) for level in range(40, 220, 6)]
    for name, level in rows:
        photo(level, (level,) * 3).save(tmp_path / "data/images" / name)
    pipe = train("score", table := write_table(tmp_path / "data/light.csv", rows), from_=home / "dino")
    dark, light = pipe.predict([photo(0, (60,) * 3), photo(1, (200,) * 3)])
    assert 20 < dark < 110 < 150 < light < 240
    assert pipe.evaluate(table)["spearman"] > 90
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    assert nf.load(tmp_path / "onnx").predict([photo(0, (60,) * 3)]) == pytest.approx([dark], rel=1e-3)


def test_an_embedder_learns_labels_that_its_base_model_does_not_see(home, train):
    def rows(seed):
        """The label is in the green, and the other channels vary more."""
        rng = np.random.default_rng(seed)
        colours = rng.uniform(30, 220, (48, 3))
        colours[:, 1] = np.resize([115, 135], 48)
        return [(photo([seed, i], colour), f"g{colour[1]:.0f}") for i, colour in enumerate(colours)]

    before = nf.load(home / "dino").evaluate(rows(1))["mrr"]
    pipe = train("embed", rows(0), valid=rows(2), from_=home / "dino", steps=40, lr=2e-3)
    assert pipe.evaluate(rows(1))["mrr"] > before + 5


@pytest.mark.parametrize(
    ("header", "metric"),
    [
        (["image1", "image2"], "mrr"),
        ([], "mrr"),
        (["anchor", "positive", "negative"], "mrr"),
        (["a", "b", "score"], "spearman"),
    ],
    ids=str,
)
def test_an_embedder_takes_pairs_triplets_and_scored_pairs(header, metric, home, train, tmp_path):
    paths = [path for path, _ in labelled(home / "train")]
    rows = [(paths[i], paths[i ^ 1], i % 5 if "score" in header else paths[i - 8]) for i in range(24)]
    table = write_table(
        tmp_path / "pairs.csv", [header] * bool(header) + [r[: len(header) or 2] for r in rows]
    )
    pipe = train("embed", table, valid=table, from_=home / "dino", steps=2)
    assert metric in pipe.evaluate(table)
    assert pipe.rank(str(paths[3]), list(map(str, paths)))[0] == (3, pytest.approx(1, abs=1e-5))


def test_stray_files_are_passed_over_and_a_cut_off_one_is_left_out_and_named(home, train, tmp_path, caplog):
    messy = shutil.copytree(home / "train", tmp_path / "messy")
    for name in (".DS_Store", "Thumbs.db", "._0.png"):
        (messy / "red" / name).write_bytes(b"\0\5\26\7")
    (messy / "red/0.png").rename(messy / "red/0.PNG")
    (messy / "blue/cut.png").write_bytes((messy / "blue/0.png").read_bytes()[:300])
    pipe = train("classify", messy, from_=home / "dino")
    assert pipe.evaluate(messy)["labels"]["blue"]["support"] == 8
    assert [each.message.split(": ")[:2] for each in caplog.records if each.levelno > logging.INFO] == [
        [f"Left out row 9 of the {role} data", f"{messy / 'blue/cut.png'} is damaged"]
        for role in ("training", "evaluation")
    ]
    assert contents(tmp_path / "run")["model.safetensors"] == contents(home / "colours")["model.safetensors"]


def test_data_and_options_that_do_not_fit_are_refused(home, train, tmp_path):
    checkpoints.make(tmp_path / "bert", "Bert", "Model")
    texts = [(f"A film, number {i}.", "ab"[i % 2]) for i in range(9)]
    gone = [(f"gone/{i}.jpg", "ab"[i % 2]) for i in range(9)]
    for task, data, options, message in [
        ("classify", home / "train", {"from_": tmp_path / "bert"}, "the data is of pictures, which"),
        ("classify", texts, {"from_": home / "dino"}, "This model reads pictures"),
        ("classify", gone, {"from_": home / "dino"}, r"no picture of the training data can be read.*0\.jpg"),
        ("classify", home / "train/red", {"from_": home / "dino"}, "a folder for each label"),
        ("classify", texts, {"augment": True}, "augment does not apply"),
        ("classify", home / "train", {"from_": home / "vit", "keep_labels": True}, "keep_labels does not"),
        ("classify", home / "train", {"from_": home / "dino", "max_length": 5}, "gives 17 tokens"),
        ("classify", home / "train", {"max_length": 60}, "such as 50"),
        ("tag", home / "train", {"from_": home / "dino"}, "tag reads text"),
    ]:
        with pytest.raises(nf.InputError, match=message):
            train(task, data, **options)


@pytest.mark.parametrize(("task", "lora"), [("classify", None), ("classify", 2), ("embed", None)])
def test_a_killed_run_resumes_with_the_same_augmentation(task, lora, home, train, tmp_path):
    options = {"from_": home / "dino", "lora": lora, "steps": 9, "save_every": 2, "lr": 1e-3}
    train(task, home / "train", "whole", **options)

    def kill(step):
        if step == 7:
            raise KilledError

    with pytest.MonkeyPatch.context() as patch:
        before_each_step(patch, kill)
        with pytest.raises(KilledError):
            train(task, home / "train", "broken", **options)
    train(task, None, "broken", resume=True)
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")

    train(task, home / "train", "plain", augment=False, **options)
    assert contents(tmp_path / "plain")["history.jsonl"] != contents(tmp_path / "whole")["history.jsonl"]


def test_a_run_resumes_from_its_cache_unless_a_picture_has_changed(train, tmp_path, monkeypatch):
    rows = write_photos(tmp_path / "photos", each=32)
    table = write_table(tmp_path / "photos.csv", rows)

    def kill(step):
        if step == 1:
            raise KilledError

    with pytest.MonkeyPatch.context() as patch:
        before_each_step(patch, kill)
        with pytest.raises(KilledError):
            train("classify", table, steps=2, save_every=1, layers=1)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        train("classify", None, resume=True)
    photo(0).save(rows[0][0])
    with pytest.raises(nf.InputError, match="data"):
        train("classify", None, "copy", resume=True)


def test_the_commands_give_a_row_for_each_file(home, command):
    shutil.copytree(home / "valid/red", "more")
    Path("more/2.png").write_bytes(b"")
    done = command("predict", home / "colours", home / "valid/blue/0.png", "more", "--out", "found.csv")
    assert (done.status, "2.png is empty" in done.errors) == (0, True)
    found = list(csv.DictReader(Path("found.csv").read_text("utf-8-sig").splitlines()))
    assert [row["prediction"] for row in found] == ["blue", "red", "red", "", "red"]

    expected = nf.load(home / "dino").embed(["more/3.png"])[0]
    command("embed", home / "dino", "more", "--out", "vectors.npy")
    assert np.isnan(np.load("vectors.npy")).any(1).tolist() == [False, False, True, False]
    np.testing.assert_allclose(np.load("vectors.npy")[3], expected, atol=1e-5)
    command("embed", home / "colours", "more", "--out", "vectors.jsonl")
    *_, broken, last = map(json.loads, Path("vectors.jsonl").read_text().splitlines())
    assert (Path(last["file"]).name, broken["embedding"]) == ("3.png", None)
    np.testing.assert_allclose(last["embedding"], expected, atol=1e-5)
    printed = json.loads(command("embed", home / "dino", "more/3.png", "--per-token").output)
    np.testing.assert_allclose(printed[0], expected, atol=1e-5)
    assert "cuts up texts" in command("embed", home / "dino", "more", "--passages").errors
    assert "use embed" in command("predict", home / "dino", "more/3.png").errors


def test_quantised_models_keep_their_answers(home, command):
    for words in ("quantize --out int8", "quantize --precision int4 --out int4", "export --int8 --out onnx"):
        name, *options = words.split()
        assert command(name, home / "colours", *options).status == 0
        assert nf.load(options[-1]).evaluate(home / "valid")["accuracy"] == 100


def test_attention_lies_over_the_picture_and_mistakes_are_shown(home, command):
    pipe, path = nf.load(home / "colours"), home / "valid/red/0.png"
    plain, first, second = nf.plots.attention(pipe, path).axes
    picture, weights = (each.get_array() for each in second.images)
    np.testing.assert_array_equal(picture, plain.images[0].get_array())
    np.testing.assert_array_equal(weights.ravel(), pipe.inspect(path).encoder[-1].weights[1, 0, 1:])
    assert (first.get_title(), picture.shape) == ("layer 2, head 1", (16, 16, 3))
    assert command("plot attention", home / "colours", path, "--layer", "all", "--out", "a.png").status == 0

    shutil.copytree(home / "valid", "wrong")
    shutil.move("wrong/red/0.png", "wrong/blue/$x^$.png")
    [axes] = nf.plots.mistakes(pipe.evaluate("wrong")).axes
    assert axes.get_xlabel().startswith("true: blue\npredicted: red")
    np.testing.assert_array_equal(axes.images[0].get_array(), np.asarray(Image.open(path)))
    assert command("evaluate", home / "colours", "wrong", "--mistakes", "worst.png").status == 0
    assert Image.open("worst.png").width > 400


def test_the_server_takes_uploads_and_no_paths(home):
    path = home / "valid/blue/0.png"
    for name in ("colours", "dino"):
        with closing(Service(pipe := nf.load(home / name), name)) as service:
            status, body = upload(service, "/predict", [("a.png", path.read_bytes())])
            expected = pipe.predict([path])[0] if name == "colours" else pytest.approx(pipe.embed([path])[0])
            assert (status, body["results"][0]["prediction"]) == (200, expected)
            status, body = upload(service, "/predict", [("cut.png", path.read_bytes()[:200])])
            assert (status, "'cut.png' is damaged" in body["error"]["message"]) == (400, True)
            assert upload(service, "/predict", [("a.png", str(path).encode())])[0] == 400
            assert post(service, "/predict", {"texts": [str(path)]})[0] == 400
