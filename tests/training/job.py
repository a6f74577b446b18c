"""What each of two ranks does for `test_ranks.py`, in the folder that is its argument."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import numbaformer as nf
from numbaformer.cli import main
from numbaformer.kernels import get_backend
from numbaformer.training.distributed.ranks import join
from tests.training.test_fit import PAIRS, SMALL, train
from tests.training.test_survival import before_each_step, spoil

OPTIONS = {"steps": 7, "dropout": 0.3, "accumulate": 2, "save_every": 4, "resume": True}
LABELLED = [(source, "asks" if source.endswith("?") else "says") for source, _ in PAIRS]


def classify(out):
    """With a row a batch, one rank has none."""
    options = {**SMALL, "batch_size": 1, "steps": 6, "dropout": 0.3}
    return nf.train("classify", LABELLED, valid=LABELLED[:9], out=out, **options)


def compare(out):
    """Rank 0 alone prepares the encoder for the probe."""
    rows = [(*pair, str(i % 2)) for i, pair in enumerate(PAIRS[:8])]
    return nf.train("classify", rows, out=out, from_="out-classify", probe=True, steps=2, progress=False)


def fail(trainer, step):
    if step == 6:
        raise OSError("the disk has gone")


def play():
    rank, found, written = join().rank, {}, set()
    sys.addaudithook(
        lambda event, arguments: (
            event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and written.add(str(arguments[0]))
        )
    )

    def attempt(out, run=train, second_rank_does=None, **options):
        with pytest.MonkeyPatch.context() as patch:
            if rank and second_rank_does:
                before_each_step(patch, second_rank_does)
            try:
                weights = run(out, **options).model.weights()
                found[out] = sum(float(abs(values).sum(dtype=float)) for values in weights.values())
            except (nf.Error, KeyboardInterrupt) as error:
                found[out] = repr(error)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(get_backend()), "set_threads", lambda _, count: found.update(threads=count))
        attempt("out-whole", **OPTIONS)
    attempt("out-classify", classify)
    attempt("out-compare", compare)
    attempt("out-resumed", second_rank_does=fail, **OPTIONS)
    attempt("out-resumed", **OPTIONS)
    attempt("out-failed", second_rank_does=fail, **OPTIONS)
    attempt(
        "out-stopped",
        second_rank_does=lambda _, step: step == 3 and signal.raise_signal(signal.SIGINT),
        steps=9,
    )
    attempt("out-skipped", second_rank_does=lambda trainer, step: step == 2 and spoil(trainer), steps=3)
    attempt("out-piped", pairs="pipe", steps=1)
    attempt("out-unlike", pairs=PAIRS[rank:], steps=1, lr=0.01, vocab_size=500)
    attempt("out-patient", pairs=PAIRS[:4], valid=[("Qq zz.", "xjxj kvkv")], patience=1, warmup=1, lr=0.03)
    with pytest.MonkeyPatch.context() as patch:
        fast = SimpleNamespace(monotonic=lambda: time.monotonic() * (1 + 99 * rank))
        patch.setattr("numbaformer.training.fit.time", fast)
        attempt("out-timed", minutes=0.3)
    found["written"] = [name for name in written if "out-" in name]
    Path(f"rank{rank}.json").write_text(json.dumps(found))

    if rank:
        before_each_step(pytest.MonkeyPatch(), fail)
    command = "train translate pairs.tsv --out out-command --width 16 --heads 2 --layers 1 --steps 9"
    main(command.split())


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    play()
