import http.client
import json
import socket
import time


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


def user(text):
    return [{"role": "user", "content": text}]
