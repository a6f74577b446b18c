"""The page as a visitor uses it, whether a server or a static folder stands behind it."""

from contextlib import contextmanager

PHONE = {"width": 360, "height": 700}
# Playwright's own waits look only every 100 to 500 ms, which would double the tests' time.
_UNTIL = """async (selector) => {
    for (const start = Date.now(); !document.querySelector(selector); ) {
        if (Date.now() > start + 120_000) throw new Error(`there is still no ${selector}`);
        await new Promise((resume) => setTimeout(resume, 5));
    }
}"""


@contextmanager
def tab(browser, **options):
    """By default on a phone's width."""
    with browser.new_context(**{"viewport": PHONE, "reduced_motion": "reduce", **options}) as context:
        yield context.new_page()


@contextmanager
def watching(page, url):
    """Opens it. The page may throw no error, open no dialog, and ask for nothing outside `url`."""
    faults = []
    listeners = {
        "dialog": lambda dialog: faults.append(dialog),
        "pageerror": lambda error: faults.append(error),
        "request": lambda request: request.url.startswith((url, "blob:")) or faults.append(request.url),
        "console": lambda said: "Content Security Policy" in said.text and faults.append(said.text),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.goto(url)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert faults == []


@contextmanager
def visiting(browser, url, **options):
    with tab(browser, **options) as page, watching(page, url):
        yield page


def wait_for(page, selector):
    page.evaluate(_UNTIL, selector)


def settle(page):
    """Wait for the result, and for its attention."""
    wait_for(page, "body:not(:has([aria-busy=true]))")


def run(page, first, second=None):
    page.fill("#first", first)
    if second is not None:
        page.fill("#second", second)
    page.keyboard.press("Control+Enter")
    settle(page)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def bars(page):
    """Each one's name and value."""
    return list(zip(texts(page, "#result .bar .name"), texts(page, "#result .bar .value"), strict=True))
