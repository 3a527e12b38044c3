"""For `check-install`: starts `casm ui` on a store with the tag `data`, and fetches its pages."""

import html
import re
import subprocess
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

PAGES = {
    "/": "name=data",
    "/artifact?name=data&tab=contents": "kept.txt",
    "/runs": "casm runs",
    "/space": "Retention rules",
    "/static/plotly.min.js": "plotly.js v",
}


def main() -> None:
    browser = build_opener(ProxyHandler({}), HTTPCookieProcessor())
    command = ["casm", "ui", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            origin = address.partition("/?")[0]
            browser.open(address, timeout=60)
            parts = set()
            for path, expected in PAGES.items():
                text = browser.open(origin + path, timeout=60).read().decode()
                assert expected in text, f"{path} lacks {expected!r}"
                parts.update(re.findall(r'(?:<link [^>]*href|src|data-load)="(/[^"]*)"', text))
            assert any("site.css" in path for path in parts), parts
            for path in parts:
                assert browser.open(origin + html.unescape(path), timeout=60).read(), path
        finally:
            server.terminate()
    print(f"casm ui served {len(PAGES) + len(parts)} pages and files.")


if __name__ == "__main__":
    main()
