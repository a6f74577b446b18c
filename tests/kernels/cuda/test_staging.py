import numpy as np

import numbaformer as nf
from numbaformer.training.distributed.data_parallel import ParallelTrainer
from numbaformer.training.distributed.ranks import Ranks


class Twins(Ranks):
    """As if a second rank had the same gradients."""

    def add(self, array, number):
        array *= 2
        return 2 * number


def test_gradients_reach_the_other_ranks_by_way_of_the_host_and_come_back(gpu):
    model = nf.LanguageModel(nf.Config(vocab_size=5, width=8, heads=1, ffn_width=8, decoder_layers=0))
    trainer = ParallelTrainer(Twins(), model, nf.AdamW(), device="cuda")
    table, gradient = model.embedding.table, np.arange(40, dtype=np.float32).reshape(5, 8)
    trainer.backend.write(table.grad, gradient)
    assert float(trainer._add_up(1.25)) == 2.5
    np.testing.assert_array_equal(table.gradient(), 2 * gradient)
