"""In bfloat16, the weights that are only run take two bytes each on the GPU."""

import numpy as np
import pytest

pytest.importorskip("clevercsv", reason="whole tasks need numbaformer installed with its dependencies")
pytest.importorskip("transformers", reason="it writes the checkpoints")
pytest.importorskip("sentencepiece", reason="Marian's tokenizer needs it")

import numbaformer as nf
from numbaformer.kernels import cuda
from tests.pretrained.checkpoints import assert_close, make

IDS = [[5, 9, 33, 7, 8]]


def logits(model, precision="float32"):
    return model(nf.Run(model.device, precision).tokens(IDS)).numpy()


@pytest.fixture(params=[True, False], ids=["tied", "untied"])
def loaded(request, gpu, tmp_path):
    """A model in bfloat16 on the GPU, and the same in float32 on the CPU."""
    make(tmp_path, "Llama", "ForCausalLM", tie_word_embeddings=request.param)
    return nf.load(tmp_path, device="cuda", precision="bfloat16").model, nf.load(tmp_path).model


def test_it_runs_in_either_precision_and_gives_back_its_exact_weights(loaded):
    model, exact = loaded
    assert_close(logits(model, "bfloat16"), logits(exact), 3e-2)
    assert_close(logits(model), logits(exact))
    np.testing.assert_equal(model.to("cpu").weights(), exact.weights())


def test_it_can_still_be_trained(loaded):
    def losses(model, precision):
        trainer = nf.Trainer(model, nf.AdamW(lr=0.01), precision=precision)
        return [float(trainer.step(IDS)) for _ in range(2)]

    expected = losses(loaded[1], "float32")
    assert expected[1] < 0.9 * expected[0]
    assert losses(loaded[0], "bfloat16") == pytest.approx(expected, rel=5e-2)


def test_lora_trains_merges_and_predicts_on_a_gpu_too_small_for_float32(idle, tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8}
    size = 4 * make(start := tmp_path / "start", "Llama", "ForCausalLM", **shape).num_parameters()
    idle(memory_limit=int(0.9 * size))
    rows, options = [("a b", "c"), ("d", "e f")], {"device": "cuda", "precision": "bfloat16"}
    pipe = nf.train("chat", rows, valid=rows, from_=start, out=tmp_path / "run", lora=2, steps=2, **options)
    pipe.predict(["a"], max_new_tokens=2)
    assert cuda._memory().held > size / 2
    merged, base = (nf.load(tmp_path / name).model.parameters() for name in ("run", "start"))
    name = next(name for name in base if "query" in name)
    np.testing.assert_array_equal(pipe.model.parameters()[name].numpy(), merged[name].numpy())
    assert (merged[name].numpy() != base[name].numpy()).any()
