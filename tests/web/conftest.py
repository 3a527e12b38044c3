from contextlib import ExitStack

import pytest

from tests.support.browsers import launch
from tests.support.web import Tab, serving


@pytest.fixture(scope="session")
def chromium():
    with launch("chromium", loopback=True) as driver:
        yield driver


@pytest.fixture
def serve():
    """`serve(store)` gives a `Site`, which lasts as long as the test."""
    with ExitStack() as stack:
        yield lambda store: stack.enter_context(serving(store))


@pytest.fixture
def visit(chromium, serve):
    """`visit(store, path)` gives a `Tab`. Any of its `problems` fails the test."""
    tabs = []

    def open_tab(store, path="/"):
        assert not tabs or tabs[-1].problems() == []
        tabs.append(Tab(chromium, serve(store)))
        return tabs[-1].go(path)

    yield open_tab
    if tabs:
        problems = tabs[-1].problems()
        tabs[-1].darken(False)
        chromium.get("about:blank")  # Otherwise the page would go on asking a server that has gone.
        chromium.get_log("browser")
        assert problems == []
