"""A loaded model keeps its weights when its file is overwritten, or says that it needs the file."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import numbaformer as nf
from numbaformer.core import tensor_files
from tests.pipeline.untrained import untrained

WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    untrained("lm", width=64, ffn_width=128, max_length=32).save(tmp_path / "model")
    return tmp_path / "model"


def answers(pipe):
    return pipe.predict_details(["We", "They work"], max_new_tokens=4)


def zero_in_place(path):
    """As `cp` of another model of the same shape does."""
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantised_folder_keeps_its_weights_when_its_file_is_overwritten(folder, tmp_path, precision):
    pipe = nf.quantize(folder, tmp_path / "small", precision)
    before, weights = answers(pipe), pipe.model.weights()
    zero_in_place(tmp_path / "small" / WEIGHTS)
    assert answers(pipe) == before
    (tmp_path / "small" / WEIGHTS).write_bytes(b"")
    assert answers(pipe) == before
    np.testing.assert_equal(pipe.model.weights(), weights)


def test_other_weights_of_the_same_size_and_date_do_not_pass_for_those_that_were_loaded(folder, tmp_path):
    stored, path = load_file(folder / WEIGHTS), folder / WEIGHTS
    save_file({name: 2 * values for name, values in stored.items()}, tmp_path / "other")
    save_file(stored, path)
    for each in (path, tmp_path / "other"):
        os.utime(each, (0, 0))  # as in a reproducible image
    pipe = nf.load(folder, precision="int8")
    shutil.copy2(tmp_path / "other", path)
    with pytest.raises(nf.InputError, match="overwritten since it was loaded"):
        pipe.save(tmp_path / "copy")


def test_a_tensor_that_has_been_read_does_not_change_with_its_file(folder):
    expected, file = load_file(folder / WEIGHTS), tensor_files.TensorFile(folder / WEIGHTS)
    found = dict(file)
    zero_in_place(folder / WEIGHTS)
    np.testing.assert_equal(found, expected)


def test_a_git_lfs_pointer_in_place_of_the_weights_is_named(folder):
    (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(nf.InputError, match="Git LFS pointer"):
        nf.load(folder)


def test_an_export_keeps_the_weights_that_lie_beside_its_graph(tmp_path, monkeypatch):
    monkeypatch.setattr("numbaformer.export.storage.INLINE_LIMIT", 0)
    nf.export.to_onnx(untrained("classify", width=64, ffn_width=128), tmp_path / "export")
    pipe, texts = nf.load(tmp_path / "export"), [("We work", "They work")]
    before = pipe.predict_details(texts)
    zero_in_place(tmp_path / "export" / "model.onnx_data")
    assert pipe.predict_details(texts) == before
