"""Headless Chromium, and an ASGI app on a loopback port for it to visit."""

import threading
from contextlib import contextmanager

import uvicorn
from processes import until

from retryledger.cli.serve import _listen

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Should a page ever name another host, it still cannot reach one.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium(path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def watched(browser, **options):
    """A page that records what it fetches, and fails on any dialog, error or blocked content."""
    context = browser.new_context(**{"viewport": DESKTOP} | options)
    page, trouble = context.new_page(), []
    page.fetched = []
    page.on("request", lambda request: page.fetched.append(request.url))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("console", lambda line: line.type == "error" and trouble.append(line.text))
    yield page
    context.close()
    assert trouble == []


def overflow(page):
    """How many pixels the page scrolls sideways."""
    return page.evaluate("document.documentElement.scrollWidth - window.innerWidth")


@contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with _listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
