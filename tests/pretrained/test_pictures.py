"""ViT, DINOv2 and their image processors beside transformers' own."""

import json
import re
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from onnxruntime import InferenceSession
from PIL import Image
from safetensors.numpy import load_file

import numbaformer as nf
from numbaformer.pretrained.families import family_of
from numbaformer.pretrained.weights import as_checkpoint
from tests.pretrained.checkpoints import assert_close, edit
from tests.pretrained.pictures import (
    CLASSES,
    SHAPES,
    make,
    our_outputs,
    photo,
    pixel_values,
    their_outputs,
    write_photos,
)

PROCESSOR = "preprocessor_config.json"


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(3):
        photo(seed).save(folder / f"{seed}.jpg")
    return sorted(folder.iterdir())


@pytest.mark.parametrize(
    ("family", "head", "changes"),
    [*((*each, {}) for each in CLASSES), ("ViT", "Model", {"qkv_bias": False, "patch_size": 5})],
    ids=str,
)
def test_outputs_and_gradients_match_transformers(family, head, changes, paths, tmp_path, caplog):
    theirs = make(tmp_path, family, head, image_size=16, **changes)
    caplog.clear()
    pipe = nf.load(tmp_path)
    assert not caplog.records, "every option that transformers writes is known"

    run = nf.Training()
    found = pipe.model(run.inputs([pipe.task.encode(path).inputs for path in paths]))
    expected = theirs(pixel_values(tmp_path, paths))[0].reshape(found.shape)
    assert_close(found.numpy(), expected)

    upstream = torch.randn(expected.shape)
    expected.backward(upstream)
    run.backward(found, upstream.numpy())
    family = family_of(theirs.config.to_dict())
    ours = as_checkpoint(family, pipe.task.hub_head, pipe.model, nf.Parameter.gradient)
    ours = {name.removeprefix(family.prefix): each.read() for name, each in family.adapt(ours).items()}
    wanted = {name.removeprefix(family.prefix): each.grad for name, each in theirs.named_parameters()}
    wanted = {name: each for name, each in wanted.items() if each is not None}
    scale = max(float(each.abs().max()) for each in wanted.values())
    assert ours.keys() - wanted.keys() <= {"embeddings.mask_token"}
    for name, gradient in wanted.items():
        np.testing.assert_allclose(ours[name], gradient, rtol=0, atol=1e-4 * scale, err_msg=name)


@pytest.mark.parametrize(("family", "head"), CLASSES)
def test_both_exports_give_transformers_outputs(family, head, paths, tmp_path, monkeypatch):
    theirs, values = make(tmp_path / "in", family, head), pixel_values(tmp_path / "in", paths)
    expected = their_outputs(theirs, values)
    nf.load(tmp_path / "in").save(tmp_path / "saved")
    pipe = nf.load(tmp_path / "saved")
    assert_close(our_outputs(pipe, paths), expected)

    pipe.to_transformers(tmp_path / "out")
    given, written = (load_file(tmp_path / name / "model.safetensors").keys() for name in ("in", "out"))
    assert written == {name for name in given if "pooler" not in name}
    again, report = type(theirs).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert [key for key in report["missing_keys"] if "pooler" not in key] == []
    assert not report["unexpected_keys"]
    assert_close(their_outputs(again, pixel_values(tmp_path / "out", paths)).detach(), expected)

    nf.export.to_onnx(pipe, folder := tmp_path / "onnx")
    assert_close(our_outputs(nf.load(folder), paths), expected)
    output = "sentence_embedding" if head == "Model" else "logits"
    feeds = {"pixel_values": pixel_values(folder, paths).numpy()}
    assert_close(InferenceSession(folder / "model.onnx").run([output], feeds)[0], expected)

    monkeypatch.chdir(folder)
    program = {}
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)[1], program)
    assert_close(np.stack([program["run"](path) for path in paths]), expected)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", {"size": 16, "feature_extractor_type": "ViTFeatureExtractor", "resample": 3}),
        ("ViT", {"size": 16, "do_normalize": False, "rescale_factor": 0.01, "resample": 0}),
        ("ViT", {"size": 16, "do_rescale": False, "image_mean": [100, 110, 120], "image_std": 50}),
        ("ViT", {"size": 21, "crop_size": 16, "image_processor_type": "DeiTImageProcessor"}),
        ("Dinov2", {"size": 12, "crop_size": {"height": 19, "width": 19}}),  # a crop that has to pad
        ("Dinov2", {"size": {"height": 36, "width": 36}, "do_center_crop": False, "resample": 1}),
    ],
    ids=str,
)
def test_a_preprocessors_settings_are_obeyed(family, settings, paths, tmp_path):
    theirs = make(tmp_path, family, "ForImageClassification")
    (tmp_path / PROCESSOR).write_text(json.dumps(settings))
    expected = their_outputs(theirs, pixel_values(tmp_path, paths))
    assert_close(our_outputs(nf.load(tmp_path), paths), expected)


@pytest.mark.parametrize(
    ("family", "file", "changes", "named"),
    [
        ("ViT", PROCESSOR, {"do_resize": False}, "do_resize"),
        ("ViT", PROCESSOR, {"do_pad": True}, "do_pad"),
        ("ViT", PROCESSOR, {"size": {"shortest_edge": 16}}, "shortest_edge"),
        ("ViT", PROCESSOR, {"size": 32}, "image_size is 16 by 16"),
        ("ViT", PROCESSOR, {"image_std": [1, 2]}, "image_std"),
        ("ViT", PROCESSOR, {"resample": 9}, "resample"),
        ("ViT", PROCESSOR, {"image_processor_type": "ConvNextImageProcessor"}, "ConvNext"),
        ("Dinov2", PROCESSOR, {"size": {"shortest_edge": 20, "longest_edge": 30}}, "longest_edge"),
        ("Dinov2", PROCESSOR, {"crop_size": {"height": 16, "width": 12}}, "crop_size"),
        ("Dinov2", "config.json", {"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ("ViT", "config.json", {"num_channels": 1}, "num_channels"),
        ("ViT", "config.json", {"patch_size": [4, 8]}, "patch_size"),
        ("ViT", "config.json", {"architectures": ["ViTForMaskedImageModeling"]}, "MaskedImage"),
        ("ViT", PROCESSOR, None, f"there is no {PROCESSOR}"),
    ],
    ids=str,
)
def test_other_settings_are_refused_by_name(family, file, changes, named, tmp_path):
    make(tmp_path, family, "Model")
    edit(tmp_path, file, **changes) if changes else (tmp_path / file).unlink()
    with pytest.raises(nf.InputError, match=named):
        nf.load(tmp_path)


@pytest.mark.parametrize("family", SHAPES)
def test_adapters_go_to_peft_and_come_back(family, paths, tmp_path):
    make(base := tmp_path / "in", family, "Model")
    write_photos(tmp_path / "photos")
    kind, values = getattr(transformers, f"{family}ForImageClassification"), pixel_values(base, paths)
    options = {"from_": base, "lora": 2, "steps": 6, "lr": 0.02, "progress": False}
    pipe = nf.train("classify", tmp_path / "photos", out=tmp_path / "run", **options)
    theirs = peft.PeftModel.from_pretrained(kind.from_pretrained(base, num_labels=3), tmp_path / "run")
    expected = their_outputs(theirs, values)
    for ours in (pipe, nf.load(tmp_path / "run")):
        assert_close(our_outputs(ours, paths), expected)
    assert abs(pipe.embed(paths) - nf.load(base).embed(paths)).max() > 0.01

    settings = peft.LoraConfig(
        r=3, init_lora_weights=False, target_modules="all-linear", modules_to_save=["classifier"]
    )
    theirs = peft.get_peft_model(kind.from_pretrained(base, num_labels=3), settings)
    theirs.save_pretrained(tmp_path / "adapter")
    assert_close(our_outputs(nf.load(tmp_path / "adapter"), paths), their_outputs(theirs, values))


@pytest.mark.parametrize(
    ("name", "head"),
    [("facebook/dinov2-small", ""), ("google/vit-base-patch16-224", "ForImageClassification")],
)
def test_published_checkpoints_match_natively_through_onnx_and_written_back(name, head, request, tmp_path):
    if not request.config.getoption("--downloads"):
        pytest.skip("it downloads a model; ask for that with --downloads")
    paths = [tmp_path / "wide.jpg", tmp_path / "tall.jpg"]
    photo(0).resize((641, 427), Image.Resampling.BICUBIC).save(paths[0])
    photo(1).resize((180, 333), Image.Resampling.BICUBIC).save(paths[1])

    def theirs(source):
        model = getattr(transformers, f"AutoModel{head}").from_pretrained(source)
        return their_outputs(model, pixel_values(source, paths)).detach()

    pipe, expected = nf.load(name), theirs(name)
    assert_close(our_outputs(pipe, paths), expected)
    nf.export.to_onnx(pipe, tmp_path / "onnx")
    assert_close(our_outputs(nf.load(tmp_path / "onnx"), paths), expected)
    pipe.to_transformers(tmp_path / "out")
    assert_close(theirs(tmp_path / "out"), expected)
