"""A real browser, with a phone's screen."""

import contextlib
import shutil

import pytest

PHONE = {"width": 390, "height": 700}
FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def phone_page():
    api = pytest.importorskip("playwright.sync_api")
    browsers = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    executable = next(browsers, None) or pytest.skip("No Chromium is on PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=FLAGS)
        page = browser.new_page(viewport=PHONE)
        page.set_default_timeout(120_000)
        page.on("filechooser", lambda _: None)  # Now, or the first key could beat the listener.
        yield page


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
