import shutil

import pytest
import web_stores
from web_browser import chromium, watched

from retryledger.web import readings


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine a page would otherwise come without its slow parts, and reload itself."""
    monkeypatch.setattr(readings, "_PATIENCE", 60)


# Playwright keeps an event loop running on its thread, which would break `asyncio.run` in any
# test that ran meanwhile. So the browser lasts for one test, and starts after the store is filled.
@pytest.fixture
def browser(needs):
    with chromium(needs(shutil.which("chromium"), "Chromium")) as started:
        yield started


@pytest.fixture
def page(browser):
    with watched(browser) as opened:
        yield opened


@pytest.fixture
def busy():
    with web_stores.busy() as harness:
        yield harness


@pytest.fixture
def hostile():
    with web_stores.hostile() as harness:
        yield harness
