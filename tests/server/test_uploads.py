"""A model of files takes them as uploads within a limit, and never as paths."""

import asyncio
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from numbaformer.data.media import FileError, Media
from numbaformer.server import limits
from numbaformer.server.service import Service
from numbaformer.tasks.common.files import FileTask
from numbaformer.text.absent import NoTokenizer
from tests.server.clients import form, post, request, upload


@dataclass(frozen=True)
class Weigh(FileTask):
    media = Media("blob", (".bin",), "blob")
    read = tokenise = dataset = evaluate = None

    def predict(self, engine, blobs, lines, /, tare=0):
        for blob in blobs:
            if not blob:
                raise FileError(f"{blob.name} is empty")
        return [{"prediction": len(blob) - tare} for blob in blobs]


@pytest.fixture
def service():
    with closing(Service(SimpleNamespace(task=Weigh(NoTokenizer(), 1), engine=None), "scales")) as service:
        yield service


def refusal(response):
    return response[0], response[1]["error"]["message"]


def test_each_file_gets_a_result_and_other_fields_are_options(service):
    found = upload(service, "/predict", [("a", b"12345"), ("b", bytes(2 * limits.BODY_BYTES))], tare="2")
    assert found == (200, {"results": [{"prediction": 3}, {"prediction": 2 * limits.BODY_BYTES - 2}]})


def test_a_bad_file_is_named(service):
    found = upload(service, "/predict", [("a", b"1"), ("空.bin", b"")])
    assert refusal(found) == (400, "the file '空.bin' is empty")


def test_no_request_can_name_a_path(service, tmp_path):
    path = tmp_path / "own.bin"
    path.write_bytes(b"123")
    responses = [
        post(service, "/predict", {"texts": [str(path)]}),
        post(service, "/v1/embeddings", {"input": str(path)}),
        post(service, "/attention", {"text": str(path)}),
        upload(service, "/predict", [], file=str(path)),
        upload(service, "/predict", [], texts=f'["{path.as_posix()}"]'),
    ]
    for status, message in map(refusal, responses):
        assert (status, "-F file=@NAME" in message) == (400, True)


def test_uploads_past_a_limit_are_refused(service, monkeypatch):
    assert upload(service, "/predict", [("a", b"1")] * (limits.FILES + 1))[0] == 400
    monkeypatch.setattr(limits, "LARGE_BODY_BYTES", 1000)
    found = upload(service, "/predict", [("a", bytes(1000))])
    assert refusal(found) == (413, "the body is over the limit of 1,000 bytes")

    async def two_at_once():
        body, headers = form([("a", bytes(500))])
        return await asyncio.gather(*(request(service, "/predict", body, headers=headers) for _ in "ab"))

    monkeypatch.setattr(limits, "HELD_BYTES", 1000)
    for _ in range(2):  # the first round's bytes are let go
        assert [status for status, _ in asyncio.run(two_at_once())] == [200, 429]


def test_a_model_of_texts_keeps_the_small_limit(in_process):
    assert upload(in_process("classify"), "/predict", [("a", bytes(limits.BODY_BYTES))])[0] == 413
