"""Ctrl-C may come between any two lines."""

import copy
import itertools
import sys

import numpy as np
import pytest

import numbaformer as nf
from numbaformer.kernels import get_backend

CONFIG = nf.Config(vocab_size=40, width=16, heads=2, ffn_width=24, decoder_layers=1, dropout=0.0)
FIRST, SECOND = [[5, 6, 7, 9], [8, 3]], [[4, 2, 11]]


def interrupt(work, at_call):
    """Run `work` with a Ctrl-C as its nth Python function begins. False if it has fewer than that."""
    calls = itertools.count()

    def trace(*_):
        if next(calls) == at_call:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert next(calls) <= at_call, "the interrupt was lost"
    return False


def state_after_second_step(trainer):
    trainer.step(SECOND)
    return b"".join(values.tobytes() for values in trainer.state().values())


def test_an_interrupted_update_is_made_whole_or_not_at_all():
    start = nf.Trainer(nf.LanguageModel(CONFIG), nf.AdamW(1e-2))
    start.step(SECOND)
    skipped, made = copy.deepcopy(start), copy.deepcopy(start)
    made.step(FIRST)
    expected = {state_after_second_step(each) for each in (skipped, made)}
    found = set()
    for call in itertools.count(3):  # which leaves out the checks of the arguments
        trainer = copy.deepcopy(start)
        model, optimiser = trainer.model, trainer.optimiser
        optimiser.attach(model)
        model.loss(nf.Training(), FIRST, None).backward()
        if not interrupt(lambda: optimiser.step(model, trainer.clip_norm), call):  # noqa: B023
            break
        found.add(state_after_second_step(trainer))
    assert found == expected


def test_an_interrupt_while_the_optimiser_gathers_its_parameters_loses_no_moment():
    start = nf.Trainer(nf.LanguageModel(CONFIG), nf.AdamW(1e-2))
    start.step(FIRST)
    for call in itertools.count(0, 23):
        trainer = copy.deepcopy(start)
        trainer.optimiser.attach(trainer.model)
        next(iter(trainer.model.parameters().values())).trainable = False
        if not interrupt(lambda: trainer.optimiser.attach(trainer.model), call):  # noqa: B023
            break
        trainer.optimiser.attach(trainer.model)
        moments, earlier = trainer.optimiser.moments(), start.optimiser.moments()
        np.testing.assert_equal(moments, {name: earlier[name] for name in moments})


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_no_interrupt_is_lost_as_a_buffer_goes_back_to_the_pool():
    buffers = [get_backend().empty((100, 33))]
    address = buffers[0].ctypes.data
    interrupt(buffers.clear, 0)
    assert get_backend().empty((100, 33)).ctypes.data == address
