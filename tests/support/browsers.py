"""The system's own Chromium and Firefox, started so that they call no server."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

DESKTOP, PHONE = (1280, 720), (375, 667)
CHROMIUM_FLAGS = [
    "--headless",
    "--no-sandbox",  # CI runs as root, and Chromium's sandbox refuses that.
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
]
FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.update.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "toolkit.telemetry.enabled": False,
    # With no proxy and no look-up of names, a service that is not listed here reaches nobody.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
}
NOTE_PROBLEMS = """() => {
  window.problems = [];
  for (const type of ["error", "unhandledrejection", "securitypolicyviolation"]) {
    addEventListener(type, (event) => problems.push(`${type}: ${event.message ?? event.reason}`));
  }
}"""


def program(*names):
    """Skips the test if it is not installed, unless CASM_TEST_REQUIRE_TOOLS is set."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        assert not os.environ.get("CASM_TEST_REQUIRE_TOOLS"), f"CI must have {names[0]}"
        pytest.skip(f"{names[0]} is not on PATH")
    return path


def launch(name, dark=False, loopback=False):
    """Selenium is given the driver's path, so it never tries to download one."""
    if name == "chromium":
        options, start = webdriver.ChromeOptions(), webdriver.Chrome
        options.binary_location = program("chromium")
        service = webdriver.ChromeService(program("chromedriver"))
        for flag in (*CHROMIUM_FLAGS, f"--blink-settings=preferredColorScheme={int(not dark)}"):
            options.add_argument(flag)
        reachable = ", EXCLUDE 127.0.0.1" if loopback else ""
        options.add_argument(f"--host-resolver-rules=MAP * ~NOTFOUND{reachable}")
    else:
        options, start = webdriver.FirefoxOptions(), webdriver.Firefox
        options.binary_location = program("firefox-esr", "firefox")
        service = webdriver.FirefoxService(program("geckodriver"))
        options.add_argument("-headless")
        options.preferences.update(FIREFOX_PREFERENCES | {"ui.systemUsesDarkTheme": int(dark)})
    options.enable_bidi = True
    driver = start(options=options, service=service)
    driver.script.add_preload_script(NOTE_PROBLEMS)
    return driver


class Page:
    """A lineage page, used with a real mouse and keyboard."""

    def __init__(self, driver, path, size=DESKTOP):
        self.driver, self.run = driver, driver.execute_script
        viewport = dict(zip(("width", "height"), size, strict=True))
        driver.browsing_context.set_viewport(driver.current_window_handle, viewport)
        driver.get(path.as_uri())

    def problems(self):
        """Its errors, and the requests that it made or that its policy blocked."""
        requests = "performance.getEntriesByType('resource').map(request => request.name)"
        return self.run(f"return [...problems, ...{requests}]")

    def actions(self):
        return webdriver.ActionChains(self.driver, duration=0)

    def wait_for(self, condition):
        WebDriverWait(self.driver, 20, 0.02).until(lambda _: condition())

    def find(self, selector, text=""):
        """The first element that `selector` picks and that holds `text`."""
        found = self.driver.find_elements(By.CSS_SELECTOR, selector)
        return found[[text in held for held in self.texts(selector)].index(True)]

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
        return [text.replace("\xa0", " ") for text in self.run(script, selector)]

    def titles(self, selector=""):
        return sorted(self.texts(f".node{selector} > text:first-of-type"))

    def card(self, title):
        index = self.texts(".node > text:first-of-type").index(title)
        return self.driver.find_elements(By.CSS_SELECTOR, ".node")[index]

    def words(self, title):
        """The lines of a card, joined by spaces."""
        script = "return [...arguments[0].querySelectorAll('text')].map(line => line.textContent)"
        return " ".join(" ".join(self.run(script, self.card(title))).split())

    def box(self, element):
        box = self.run("return arguments[0].getBoundingClientRect().toJSON()", element)
        return {name: box[name] for name in ("x", "y", "width", "height")}

    def click(self, element):
        self.actions().click(element).perform()

    def press(self, *keys):
        self.actions().send_keys(*keys).perform()

    def search(self, query):
        """Gives the titles of the cards that match."""
        field = self.find("#search")
        field.clear()
        field.send_keys(query)
        return self.titles(".match")

    def panel(self):
        return self.texts("#panel")[0]

    def rows(self):
        """The table of a group's members, with its header."""
        rows = "[...document.querySelectorAll('#panel tr')]"
        return self.run(f"return {rows}.map(row => [...row.cells].map(cell => cell.textContent))")
