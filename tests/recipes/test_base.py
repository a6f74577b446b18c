"""A recipe from outside the package."""

import tomllib

import numpy as np

import numbaformer as nf
from numbaformer.recipes.base import Prepared, Recipe
from numbaformer.recipes.findings import Outcome
from numbaformer.tasks.classify import Classify
from tests.tasks.little_data import SMALL, labelled


class AlwaysTheLastLabel(Recipe):
    def options(self, settings, setup):
        return {"weight_decay": 0.25, "warmup": 7}

    def prepare(self, model, settings, setup, findings):
        model.head.bias.assign(np.float32(100 * np.arange(len(setup.labels))))
        return Prepared(Outcome(tunes=False), changed=("head.",))


def test_a_recipe_fills_the_options_left_open_and_gives_the_model_that_is_kept(tmp_path, monkeypatch):
    dataset = Classify.dataset
    monkeypatch.setattr(
        Classify, "dataset", lambda *given: dataset(*given)._replace(recipe=AlwaysTheLastLabel())
    )
    pipe = nf.train("classify", labelled(60), out=tmp_path, warmup=3, **SMALL)
    used = tomllib.loads((tmp_path / "run.toml").read_text())
    assert (used["weight_decay"], used["warmup"]) == (0.25, 3)
    assert nf.load(tmp_path).predict(["u c c", "u f f"]) == [pipe.task.labels[-1]] * 2
