"""A store served as `casm ui` serves it, and a browser's tab on it."""

import http.client
import os
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from cas_manifest import open_store
from cas_manifest.web.server import listen, server_of
from tests.support.browsers import Page

DESKTOP, PHONE = (1280, 800), (390, 844)
TOKEN = "a-token-for-tests"
HOSTILE = "<img src=x onerror=problems.push(1)>'\"&amp; {{7*7}} $(x) #?%41+é"


class Site:
    """A server's address. `get` asks it without a browser."""

    def __init__(self, port, token=TOKEN):
        self.port, self.token, self.origin = port, token, f"http://127.0.0.1:{port}"

    def get(self, path, headers=None, method="GET", signed_in=True):
        """Gives the response, with its `status`, `headers`, `body` and `text`."""
        cookie = {"Cookie": f"casm-ui-{self.port}={self.token}"} if signed_in else {}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, path, headers=cookie | (headers or {}))
            response = connection.getresponse()
            response.body = response.read()
        finally:
            connection.close()
        response.text = response.body.decode(errors="replace")
        return response


@contextmanager
def serving(store):
    """Serves on a thread. The store is opened anew, as another process would open it."""
    server = server_of(open_store(store.location), TOKEN)
    with listen(0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Site(listener.getsockname()[1])
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


class Tab(Page):
    """Adds to `Page` what a site of many pages needs."""

    def __init__(self, driver, site):
        self.driver, self.run, self.site = driver, driver.execute_script, site
        self.resize(DESKTOP)

    def go(self, path):
        joint = "&" if "?" in path else "?"
        self.driver.get(f"{self.site.origin}{path}{joint}token={self.site.token}")
        return self

    def resize(self, size):
        viewport = dict(zip(("width", "height"), size, strict=True))
        self.driver.browsing_context.set_viewport(self.driver.current_window_handle, viewport)

    def darken(self, dark=True):
        feature = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})

    @property
    def address(self):
        return urlsplit(self.driver.current_url)._replace(scheme="", netloc="").geturl()

    def follow(self, element):
        """Clicks, and waits for the next page."""
        self.run("window.isOld = true")
        element.click()
        self.wait_for(lambda: self.run("return !window.isOld && document.readyState == 'complete'"))

    def rows(self, selector="main"):
        """The cells' texts in the bodies of the tables under `selector`."""
        rows = "[...document.querySelectorAll(arguments[0] + ' tbody tr')]"
        cells = "[...row.cells].map(cell => cell.textContent.trim().replace(/\\s+/g, ' '))"
        return self.run(f"return {rows}.map(row => {cells})", selector)

    def wait_until_loaded(self):
        """Waits for the parts that the page fetches after it has opened."""
        done = "return document.readyState == 'complete' && !document.querySelector('.loading')"
        self.wait_for(lambda: self.run(done))

    def overflows(self):
        return self.run("return document.documentElement.scrollWidth > innerWidth")

    def problems(self):
        """The errors in the console since the last call, and requests to other origins.

        The policy blocks such a request on any page, which is then an error too.
        """
        log = self.driver.get_log("browser")
        errors = [entry["message"] for entry in log if entry["level"] == "SEVERE"]
        requests = self.run("return performance.getEntriesByType('resource').map(r => r.name)")
        own = (f"{self.site.origin}/", f"blob:{self.site.origin}/", "data:")
        foreign = [url for url in requests if not url.startswith(own)]
        return errors + foreign + self.run("return window.problems?.splice(0) ?? []")

    def expect_status(self, status):
        """Chromium logs an error for a response that failed. Asserts that, and no other problem."""
        problems = self.problems()
        assert problems and all(f"status of {status}" in text for text in problems), problems

    def screenshots(self, name):
        """With CASM_TEST_SCREENSHOTS=FOLDER, saves the page: light, dark and at a phone's width."""
        if folder := os.environ.get("CASM_TEST_SCREENSHOTS"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            for look, size in (("phone", PHONE), ("dark", DESKTOP), ("light", DESKTOP)):
                self.resize(size)
                self.darken(look == "dark")
                self.driver.execute_async_script("setTimeout(arguments[0], 400)")
                self.driver.save_screenshot(f"{folder}/{name}-{look}.png")
