import asyncio
import http.client
import json
import socket
import time
from functools import lru_cache

from numbaformer.server.app import make_app

_app_of = lru_cache(1)(lambda service: make_app(service, None))


def connect(server):
    return http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)


def call(server, path, body=None, **headers):
    """The status and the JSON."""
    connection = connect(server)
    try:
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def post(service, path, body):
    """The status and the JSON, from a service in this process."""
    return asyncio.run(request(service, path, body))


async def request(service, path, body, leaves=None):
    """Its client disconnects at the event `leaves`."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    requests, sent = [{"type": "http.request", "body": data}], []

    async def receive():
        if requests:
            return requests.pop()
        await (asyncio.to_thread(leaves.wait, 30) if leaves else asyncio.Future())
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    await _app_of(service)({**scope, "headers": [(b"host", b"localhost")]}, receive, send)
    return (sent[0]["status"], json.loads(sent[1]["body"])) if sent else None


def begin(server, path, body, length=None):
    """A socket that has sent a request, and has read nothing."""
    data, opened = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", server.port), 60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n"
    opened.sendall(head.encode() + data)
    return opened


def wait_for(server, **state):
    deadline = time.monotonic() + 30
    while not state.items() <= (health := call(server, "/health")[1]).items():
        assert time.monotonic() < deadline, health
        time.sleep(0.005)


def codes(result):
    return [notice["code"] for notice in result.get("notices", ())]


def user(text):
    return [{"role": "user", "content": text}]
