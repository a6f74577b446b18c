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


def form(files, **fields):
    """The body and the headers of a multipart form. Each file is a name and its bytes."""
    parts = [(f'name="{name}"', value.encode()) for name, value in fields.items()]
    parts += [(f'name="file"; filename="{name}"', data) for name, data in files]
    body = b""
    for disposition, data in parts:
        body += f"--fence\r\nContent-Disposition: form-data; {disposition}\r\n\r\n".encode() + data + b"\r\n"
    body += b"--fence--\r\n"
    return body, {"content-type": "multipart/form-data; boundary=fence", "content-length": str(len(body))}


def upload(service, path, files, **fields):
    body, headers = form(files, **fields)
    return asyncio.run(request(service, path, body, headers=headers))


async def request(service, path, body, leaves=None, headers=None):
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
    pairs = [
        (name.encode(), value.encode()) for name, value in {"host": "localhost", **(headers or {})}.items()
    ]
    await _app_of(service)({**scope, "headers": pairs}, receive, send)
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
