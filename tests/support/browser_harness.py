"""Starts headless Chromium, and checks what every page must get right."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

CUT_OFF = """[...document.querySelectorAll("body *")].filter((node) => {
    const {width, left, right} = node.getBoundingClientRect();
    return width && (left < 0 || right > innerWidth);
}).map((node) => node.outerHTML.slice(0, 80))"""
BRIGHTNESS = """(node) => [getComputedStyle(node).color, getComputedStyle(document.body).backgroundColor]
    .map((colour) => Number(colour.match(/[0-9]+/g)[1]))"""


@contextmanager
def headless_chromium():
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        assert chromium, "these tests need chromium on PATH"
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


def assert_fits_and_follows_the_theme(page, text):
    """On a desktop and on a phone. `text` locates some of the page's own."""
    for width, theme in ((1280, "light"), (390, "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=theme)
        page.evaluate("new Promise(requestAnimationFrame)")
        assert (page.evaluate(CUT_OFF), page.evaluate("document.documentElement.scrollWidth")) == ([], width)
        ink, paper = text.evaluate(BRIGHTNESS)
        assert (ink - paper if theme == "dark" else paper - ink) > 128
