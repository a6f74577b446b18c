from dataclasses import replace

import numpy as np
import pytest

import numbaformer as nf
from bench.workloads import Workload

torch = pytest.importorskip("torch")

from bench.peers.pytorch import Peer  # noqa: E402

CONFIG = nf.Config(
    vocab_size=53, width=24, heads=3, ffn_width=40, encoder_layers=2, decoder_layers=2, dropout=0
)


@pytest.mark.parametrize(("norm", "activation"), [("post", "relu"), ("pre", "gelu")])
@pytest.mark.parametrize("kind", ["Seq2Seq", "LanguageModel", "Classifier"])
def test_ten_steps_follow_pytorchs_losses_from_the_same_weights(kind, norm, activation):
    config, rng = replace(CONFIG, norm=norm, activation=activation), np.random.default_rng(0)
    model, peer = Workload(kind, config, 0).model(), Peer(kind, config, 0.1, "cpu", "float32", lr=3e-3)
    peer.load_state_dict({name: torch.from_numpy(values) for name, values in model.weights().items()})
    trainer = nf.Trainer(model, nf.AdamW(lr=3e-3), clip_norm=1.0, label_smoothing=0.1)

    inputs, texts = ([rng.integers(53, size=n).tolist() for n in rng.integers(2, 20, 6)] for _ in range(2))
    targets = {"Seq2Seq": texts, "LanguageModel": None, "Classifier": [0, 1, 1, 0, 1, 0]}[kind]
    ours = [float(trainer.step(inputs, targets)) for _ in range(10)]
    np.testing.assert_allclose(ours, [float(peer.step(inputs, targets)) for _ in range(10)], rtol=1e-4)
    assert ours[-1] < 0.9 * ours[0]
