"""Starts headless Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def headless_chromium():
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        assert chromium, "these tests need chromium on PATH"
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)
