"""A child is forked while another thread is held up in the middle of a prediction."""

import os

import pytest

PROGRAM = """
import os, signal, sys, threading
import numbaformer as nf

config = nf.Config(vocab_size=40, width=16, heads=2, ffn_width=24, decoder_layers=1)
def own_op(x):
    return x

def write():
    model = nf.LanguageModel(config)
    written = nf.generate(model, [[1, 2]], max_new_tokens=4)
    nf.custom_op(own_op, None)(nf.Run().tensor([[[1.0]]]))
    return written

def child_finishes(held_in):
    arrived, forked = threading.Event(), threading.Event()
    def hold(frame, event, _):
        if frame.f_code.co_name == held_in and not arrived.is_set():
            arrived.set()
            forked.wait(0.5)  # a fork may wait for this thread
    def work():
        sys.settrace(hold)
        write()
    (thread := threading.Thread(target=work)).start()
    while not arrived.wait(0.01):
        assert thread.is_alive(), held_in
    if (child := os.fork()) == 0:
        signal.alarm(300 if held_in == "_read" else 10)  # the first may have to compile
        os._exit(len(write()[0]) != 4)
    forked.set()
    thread.join()
    return os.waitpid(child, 0)[1] == 0

# Loading a kernel, packing a weight, preparing a graph's replay, and a user's op.
places = "_read", "pack_panels", "_chain", "own_op"
print([place for place in places if not child_finishes(place)])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_inherits_no_lock_from_a_thread_that_is_predicting(python):
    assert python(PROGRAM).stdout.strip() == "[]"
