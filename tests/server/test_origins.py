"""Which web pages may call the server."""

import pytest
from starlette.testclient import TestClient

from numbaformer.server.app import make_app
from numbaformer.server.origins import checked_origins

APP, OTHER = "https://app.example", "https://other.example"
KEY = {"authorization": "Bearer key"}
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}


@pytest.fixture
def client_of(in_process):
    service = in_process("embed")
    return lambda key, *origins: TestClient(make_app(service, key, origins), "http://localhost")


def embed(client, **headers):
    return client.post("/v1/embeddings", json={"input": "a"}, headers=headers)


@pytest.mark.parametrize(
    ("key", "headers", "status"),
    [
        (None, {}, 403),
        (None, KEY, 403),
        (None, {"sec-fetch-site": "same-site"}, 403),
        (None, {"sec-fetch-site": "same-origin"}, 200),
        ("key", {}, 401),
        ("key", KEY, 200),
        ("key", {**KEY, "sec-fetch-site": "cross-site"}, 403),
    ],
    ids=str,
)
def test_an_origin_that_differs_from_the_host_must_show_that_it_is_the_servers_own(
    key, headers, status, client_of
):
    response = embed(client_of(key), origin=APP, **headers)
    assert (response.status_code, "access-control-allow-origin" in response.headers) == (status, False)
    assert (f"--allow-origin {APP}" in response.text) == (status == 403)


def test_only_an_allowed_origin_passes_its_preflight_and_reads_answers_and_errors(client_of):
    def allowed(response):
        return response.headers.get("access-control-allow-origin")

    client = client_of("key", APP)
    assert allowed(client.options("/v1/embeddings", headers={"origin": APP, **PREFLIGHT})) == APP
    for each in (client, client_of("key")):
        refused = each.options("/v1/embeddings", headers={"origin": OTHER, **PREFLIGHT})
        assert (refused.is_success, allowed(refused)) == (False, None)
    crossing = {"origin": APP, "sec-fetch-site": "cross-site"}
    responses = embed(client, **crossing, **KEY), embed(client, **crossing)
    assert [(each.status_code, allowed(each)) for each in responses] == [(200, APP), (401, APP)]
    assert embed(client_of(None, APP), origin=OTHER).status_code == 403


def test_an_origin_is_spelled_as_browsers_do():
    given = ["HTTPS://App.example:443/", "http://[::1]:8080", "*"]
    assert checked_origins(given, has_key=True) == [APP, "http://[::1]:8080", "*"]


@pytest.mark.parametrize(
    ("origin", "cause"), [("*", "needs an --api-key"), ("app.example", "a scheme"), (f"{APP}/x", "a scheme")]
)
def test_a_bad_origin_is_refused_before_the_model_loads(origin, cause, command):
    assert cause in command("serve no-model --allow-origin", origin).errors
