import pytest

import numbaformer as nf
from numbaformer.text.demo_sentences import sentence_pairs

PAIRS = sentence_pairs()[::15]


@pytest.fixture(scope="session")
def pipes(tmp_path_factory):
    """A briefly trained model of each task, by the task's name."""
    folder, english = tmp_path_factory.mktemp("pipes"), [pair[:1] for pair in PAIRS]
    data = {
        "translate": PAIRS,
        "lm": english,
        "mlm": english,
        "classify": [(text, "question" if "?" in text else "statement") for text, _ in PAIRS],
        "tag": [(text.split(), ["B-first"] + ["O"] * text.count(" ")) for text, _ in PAIRS],
    }
    shape = {
        "width": 32,
        "heads": 2,
        "ffn_width": 64,
        "layers": 2,
        "max_length": 24,
        "steps": 150,
        "lr": 5e-3,
    }
    return {
        task: nf.train(task, rows, out=folder / task, progress=False, **shape) for task, rows in data.items()
    }
