"""The machine's Chromium, kept off the network. Run it to take a picture of a report:

python -m benchmarks.browser probe-demo/report.html report.png [--dark] [--width 390] [--height 900]
"""

import argparse
import contextlib
import os
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MISSING = "no chromium is on the PATH; on Debian: apt-get install chromium"


def find():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as driver:
        # Chromium refuses to start its sandbox as root.
        browser = driver.chromium.launch(
            executable_path=find(), args=_FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        try:
            yield browser
        finally:
            browser.close()


def main():
    parser = argparse.ArgumentParser(description="Take a picture of a report.")
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--width", type=int, default=1000)
    parser.add_argument("--height", type=int, help="default: the whole page")
    parser.add_argument("--scale", type=float, default=1, help="2 for a sharp picture")
    flags = parser.parse_args()
    if not find():
        parser.error(MISSING)
    with chromium() as browser:
        tab = browser.new_page(
            viewport={"width": flags.width, "height": flags.height or 600},
            color_scheme="dark" if flags.dark else "light",
            device_scale_factor=flags.scale,
        )
        tab.goto(flags.report.resolve().as_uri())
        tab.screenshot(path=flags.picture, full_page=not flags.height)


if __name__ == "__main__":
    main()
