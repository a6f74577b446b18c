"""A real server on a thread of this process, so that a test can swap its model, slow it down or stop it."""

import socket
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache

import pytest
import uvicorn

import numbaformer as nf
from numbaformer.server import app
from numbaformer.server.service import Service
from tests.browsing import tab, wait_for, watching

SUB_PATH = "/behind/a/proxy"  # so that every test also shows that the page's addresses are relative


class Site:
    def __init__(self):
        self.port, self.service = 0, None
        self.start()
        self.url = f"http://127.0.0.1:{self.port}{SUB_PATH}/"

    async def __call__(self, scope, receive, send):
        await self.app({**scope, "path": scope["path"].removeprefix(SUB_PATH)}, receive, send)

    def serve(self, pipe, name="model", key=None):
        self.retire()
        self.service = Service(pipe, name)
        self.app = app.make_app(self.service, key)

    def slow_down(self):
        """An answer then takes far longer than a test."""
        scheduler = self.service.stepper.scheduler
        step = scheduler.step
        scheduler.step = lambda: time.sleep(0.02) or step()

    def start(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        options = {"log_config": None, "lifespan": "off", "ws": "none", "interface": "asgi3"}
        self.server = uvicorn.Server(uvicorn.Config(self, **options))
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.thread.start()

    def stop(self):
        """As if it were killed: the requests under way are not finished."""
        for connection in list(self.server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)
        self.server.should_exit = True
        self.thread.join()

    def retire(self):
        if self.service:
            self.service.close()

    def close(self):
        self.stop()
        self.retire()


@pytest.fixture(scope="module")
def site():
    with closing(Site()) as site:
        yield site


@pytest.fixture(scope="session")
def tiny(folders):
    """A task's tiny model, with any other values of the task's fields."""
    load = cache(lambda name: nf.load(folders / name))

    def tiny(name, **fields):
        pipe = load(name)
        return nf.Pipeline(replace(pipe.task, **fields), pipe.engine, pipe.model)

    return tiny


@pytest.fixture(scope="module")
def shared_tab(browser):
    """A new tab takes longer than most tests do."""
    with tab(browser) as page:
        yield page


@pytest.fixture
def visit(site, browser, shared_tab):
    """Serves a pipeline, and opens its page. With any options of the browser's, that is in a new tab."""
    with ExitStack() as stack:

        def visit(pipe, key=None, **options):
            site.serve(pipe, key=key)
            page = stack.enter_context(tab(browser, **options)) if options else shared_tab
            stack.enter_context(watching(page, site.url))
            stack.callback(page.unroute_all)
            stack.callback(page.keyboard.press, "Escape")  # which stops an answer that is still running
            wait_for(page, "#key" if key else "#run")
            return page

        yield visit
    if not site.thread.is_alive():
        site.start()
