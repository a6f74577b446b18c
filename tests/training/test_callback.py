import json

import numpy as np
import pytest

import numbaformer as nf
from tests.tasks.little_data import SMALL, labelled

OPTIONS = SMALL | {"steps": 45, "batch_size": 16}


def history(folder):
    return list(map(json.loads, (folder / "history.jsonl").read_text().splitlines()))


def test_the_callback_gets_every_line_of_the_history_once_it_is_written(tmp_path):
    seen = []

    def callback(record):
        assert record in history(tmp_path)
        seen.append(dict(record))
        record.clear()  # which is its own copy

    nf.train("classify", labelled(90), out=tmp_path, callback=callback, **OPTIONS)
    assert seen == history(tmp_path)
    assert [record["step"] for record in seen] == list(range(1, 46))
    assert "valid_accuracy" in seen[-1]


def test_a_run_that_its_callback_stopped_resumes_to_the_same_model(tmp_path):
    def stop_at_validation(record):
        if "valid_loss" in record:
            raise TimeoutError(record["step"])

    whole = nf.train("classify", labelled(90), out=tmp_path / "whole", **OPTIONS)
    with pytest.raises(TimeoutError) as stopped:
        nf.train("classify", labelled(90), out=tmp_path / "broken", callback=stop_at_validation, **OPTIONS)
    seen = []
    options = OPTIONS | {"resume": True, "callback": seen.append}
    resumed = nf.train("classify", labelled(90), out=tmp_path / "broken", **options)
    assert seen == history(tmp_path / "whole")[stopped.value.args[0] :] != []
    np.testing.assert_equal(resumed.model.weights(), whole.model.weights())


def test_a_list_of_callbacks_is_refused_before_any_work(tmp_path):
    with pytest.raises(nf.InputError, match="callback must be a function"):
        nf.train("classify", labelled(90), out=tmp_path / "run", callback=[print], **OPTIONS)
    assert not (tmp_path / "run").exists()
