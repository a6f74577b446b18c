"""A copy or a pickle of a pipeline in any precision."""

import copy
import pickle

import numpy as np
import peft
import pytest
import transformers
from safetensors.numpy import load_file

import numbaformer as nf
from numbaformer.kernels.cpu.simd.target import HAS_BFLOAT16
from tests.pipeline.untrained import untrained
from tests.pretrained.checkpoints import make

BFLOAT16 = pytest.mark.skipif(not HAS_BFLOAT16, reason="this processor has no bfloat16")
COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    untrained("lm", width=128, ffn_width=512, max_length=32).save(tmp_path / "model")
    return tmp_path / "model"


def logits(pipe):
    return pipe.engine.logits([[5, 9, 30, 41], [7]])


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_copy_of_a_quantised_folder_has_the_same_bits_and_size(folder, tmp_path, precision, way):
    pipe = nf.quantize(folder, tmp_path / "small", precision)
    twin = COPIES[way](pipe)
    np.testing.assert_array_equal(logits(twin), logits(pipe))
    assert len(pickle.dumps(twin)) < 1.1 * (tmp_path / "small" / WEIGHTS).stat().st_size


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize(
    ("precision", "fraction"),
    [pytest.param("bfloat16", 0.55, marks=BFLOAT16), ("int8", 0.35), ("int4", 0.25)],
)
def test_a_copy_of_a_rounded_model_is_small_and_needs_no_file_to_predict(folder, precision, fraction, way):
    pipe, size = nf.load(folder, precision=precision), (folder / WEIGHTS).stat().st_size
    expected = logits(pipe)
    (folder / WEIGHTS).write_bytes(b"")
    twin = COPIES[way](pipe)
    np.testing.assert_array_equal(logits(twin), expected)
    assert len(pickle.dumps(twin)) < fraction * size


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_pickle_of_a_rounded_checkpoint_has_the_same_bits_and_the_exact_weights(tmp_path, family):
    make(tmp_path, family, "ForCausalLM" if family == "Llama" else "LMHeadModel")
    pipe = nf.load(tmp_path, precision="int8")
    twin = COPIES["pickle"](pipe)
    np.testing.assert_array_equal(logits(twin), logits(pipe))
    np.testing.assert_equal(twin.model.weights(), nf.load(tmp_path).model.weights())


def test_a_pickle_of_a_rounded_adapter_has_the_same_bits_and_the_merged_weights(tmp_path):
    (tmp_path / "base").mkdir()
    make(tmp_path / "base", "Llama", "ForCausalLM")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    pipe = nf.load(tmp_path / "adapter", precision="int8")
    twin = COPIES["pickle"](pipe)
    np.testing.assert_array_equal(logits(twin), logits(pipe))
    np.testing.assert_equal(twin.model.weights(), nf.load(tmp_path / "adapter").model.weights())


def test_a_pickle_saves_the_exact_weights_or_says_which_file_it_needs(folder, tmp_path):
    pickled = pickle.dumps(nf.load(folder, precision="int8"))
    pickle.loads(pickled).save(tmp_path / "copy")
    np.testing.assert_equal(load_file(tmp_path / "copy" / WEIGHTS), load_file(folder / WEIGHTS))
    (folder / WEIGHTS).unlink()
    with pytest.raises(nf.InputError, match=r"cannot read .*model\.safetensors"):
        pickle.loads(pickled).save(tmp_path / "second")


def test_training_a_copy_leaves_the_original_as_it_was(folder):
    pipe = nf.load(folder)
    before, twin = logits(pipe), copy.deepcopy(pipe)
    nf.Trainer(twin.model, nf.AdamW(1e-2)).step([[5, 9, 30, 41]])
    assert not np.array_equal(logits(twin), before)
    np.testing.assert_array_equal(logits(pipe), before)
