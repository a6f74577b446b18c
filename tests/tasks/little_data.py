"""Made-up rows for the tasks that fine-tune an encoder."""

from contextlib import chdir

import numpy as np
import pytest

import numbaformer as nf

SMALL = {"width": 32, "heads": 2, "ffn_width": 64, "layers": 1, "progress": False}
TOPICS = {"card": "c", "fees": "f", "好": "好"}


def noise(random, count=2):
    return list(random.choice(list("uvwxyz"), count))


def topical(count, seed=0):
    """Texts that name any of the topics, and those topics."""
    random = np.random.default_rng(seed)
    labels = [[topic for topic in TOPICS if random.random() < 0.4] for _ in range(count)]
    return [(" ".join([*noise(random), *map(TOPICS.get, each)]), each) for each in labels]


def labelled(count, seed=0):
    random, topics = np.random.default_rng(seed), list(TOPICS)
    return [
        (" ".join([*noise(random, 1), *[TOPICS[topics[i % 3]]] * 2]), topics[i % 3]) for i in range(count)
    ]


def rated(count, seed=0):
    """The score is 1,000, and 50 more for each g."""
    random = np.random.default_rng(seed)
    return [
        (" ".join(["g"] * n + ["b"] * (4 - n) + noise(random)), 1000 + 50 * n)
        for n in random.integers(5, size=count).tolist()
    ]


def whole_beside_broken(task, rows, folder, monkeypatch, **options):
    """A finished run's pipeline. In `folder / "broken"`, the same run is broken off after its sixth step."""
    options |= {"save_every": 4, "progress": False}
    whole = nf.train(task, rows, out=folder / "whole", **options)
    accumulate = nf.Trainer.accumulate

    def failing(trainer, *batches):
        has_begun = (folder / "broken" / "checkpoint.safetensors").exists()
        return 1 / 0 if has_begun and trainer.optimiser.steps == 6 else accumulate(trainer, *batches)

    with monkeypatch.context() as patch:
        patch.setattr(nf.Trainer, "accumulate", failing)
        with pytest.raises(ZeroDivisionError):
            nf.train(task, rows, out=folder / "broken", **options)
    return whole


def assert_resumes_exactly(task, rows, folder, monkeypatch, **options):
    """The run takes no options when it goes on."""
    whole = whole_beside_broken(task, rows, folder, monkeypatch, **options)
    resumed = nf.train(task, rows, out=folder / "broken", resume=True, progress=False)
    np.testing.assert_equal(resumed.model.weights(), whole.model.weights())


def readme_program(pipe, folder):
    """The function `predict` in the README of the pipeline's export."""
    nf.export.to_onnx(pipe, folder)
    program, names = (folder / "README.md").read_text("utf-8").split("```python")[1].split("print(")[0], {}
    with chdir(folder):
        exec(program, names)
    return names["predict"]
