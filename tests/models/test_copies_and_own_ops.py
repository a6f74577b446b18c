import copy
import pickle

import numpy as np
import pytest

import numbaformer as nf
from tests.pretrained.checkpoints import make

CONFIG = nf.Config(vocab_size=40, width=16, heads=2, ffn_width=24, encoder_layers=2, decoder_layers=2)
BATCH = [[5, 6, 7, 9], [8, 3]]
COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
MIXERS = {
    "running sum": lambda x: np.cumsum(x, 0),
    "shift": lambda x: x + 3 * np.vstack([0 * x[:1], x[:-1]]),
    "looks ahead": lambda x: x - 2 * x.mean(0),
}


class Mixed(nf.Module):
    def __init__(self, block, mix):
        self.block, self.mix = block, mix

    def __call__(self, x, *memory):
        return self.block(self.mix(x), *memory)


@pytest.mark.parametrize("kind", [nf.LanguageModel, nf.Seq2Seq])
@pytest.mark.parametrize("mixer", MIXERS)
def test_an_op_that_mixes_tokens_writes_what_whole_passes_do(kind, mixer):
    model, sources = kind(CONFIG), BATCH[::-1] if kind is nf.Seq2Seq else None
    for stack in (model.decoder, *([model.encoder] if sources else [])):
        stack.blocks[1] = Mixed(stack.blocks[1], nf.custom_op(MIXERS[mixer], None))
    expected = []
    for row, ids in enumerate(map(list, BATCH)):
        for _ in range(12):
            run = nf.Run()
            source = [run.tokens([sources[row]])] if sources else []
            ids.append(int(model(*source, run.tokens([ids])).numpy()[-1].argmax()))
        expected.append(ids[-12:])
    assert nf.generate(model, BATCH, sources, max_new_tokens=12) == expected
    alone = [
        nf.generate(model, [BATCH[i]], sources and [sources[i]], max_new_tokens=6, beams=3)[0] for i in (0, 1)
    ]
    assert nf.generate(model, BATCH, sources, max_new_tokens=6, beams=np.int64(3)) == alone


def test_an_op_that_is_per_token_sees_only_the_new_tokens():
    model, rows = nf.LanguageModel(CONFIG), []
    mix = nf.custom_op(lambda x: rows.append(len(x)) or x, None, per_token=True)
    model.decoder.blocks[1] = Mixed(model.decoder.blocks[1], mix)
    nf.generate(model, BATCH, max_new_tokens=3)
    assert rows == [6, 2, 2]


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("steps", [0, 3])
def test_a_copy_of_a_trainer_trains_as_the_original_does(way, steps):
    optimiser = nf.AdamW(1e-2, schedule=nf.schedules.cosine_decay(2, 10))
    trainer = nf.Trainer(nf.LanguageModel(CONFIG), optimiser)
    for _ in range(steps):
        trainer.step(BATCH)
    twin = COPIES[way](trainer)
    np.testing.assert_equal(twin.state(), trainer.state())
    losses = [[float(each.step(BATCH)) for _ in range(4)] for each in (twin, trainer)]
    assert losses[0] == losses[1]
    np.testing.assert_equal(twin.state(), trainer.state())


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_of_a_pipeline_has_the_same_ids_and_each_weight_once(way, tmp_path):
    make(tmp_path, "Bert", "ForSequenceClassification")
    pipe, texts = nf.load(tmp_path), ["a [SEP] b"] * 40
    size = len(pickle.dumps(pipe))
    expected = pipe.predict_details(texts)
    assert len(pickle.dumps(pipe)) < 1.02 * size
    assert COPIES[way](pipe).predict_details(texts) == expected


@pytest.mark.parametrize(
    "replace",
    [
        lambda block, config: Mixed(block, nf.custom_op(np.tanh, None)),
        lambda block, config: nf.nn.Block(config, np.random.default_rng(0), causal=True),
    ],
)
def test_a_pipeline_with_a_replaced_block_is_refused_when_it_is_saved(replace, tmp_path):
    make(tmp_path / "in", "Bert", "Model")
    pipe = nf.load(tmp_path / "in")
    blocks = pipe.model.encoder.blocks
    blocks[1] = replace(blocks[1], pipe.model.config)
    for save in (pipe.save, pipe.to_transformers):
        with pytest.raises(nf.InputError, match=r"model\.encoder\.blocks\.1.* is not what"):
            save(tmp_path / "out")
    assert not (tmp_path / "out").exists()
