"""The server asks a task what it takes and gives, so it serves one that it has never heard of."""

from contextlib import closing

import numbaformer as nf
from numbaformer.pipeline import Pipeline
from numbaformer.server.service import Service
from numbaformer.tasks.base import Task
from tests.server.clients import post


class Locate(Task):
    """Finds the first text in the second."""

    texts_at_once = (2,)
    read = tokenise = dataset = evaluate = None

    def predict(self, engine, texts, lines, /):
        return [{"prediction": part, "start": whole.find(part)} for part, whole in texts]


def test_a_pair_tasks_extra_details_reach_the_client(folders, monkeypatch):
    monkeypatch.setattr(Locate, "name", "locate", raising=False)  # set here, so that it is not registered
    base = nf.load(folders / "classify")
    pipe = Pipeline(Locate(base.tokenizer, 64), base.engine, base.model)
    with closing(Service(pipe, "locate")) as service:
        found = post(service, "/predict", {"texts": [["北京", "在北京"]]})
        assert found == (200, {"results": [{"prediction": "北京", "start": 1}]})
        assert post(service, "/predict", {"texts": [["北京", 1]]})[0] == 400
