import os
import shutil

import pytest

from tests.support import copy_case, nanhunt

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1200,900"
)
# It would end a script element, load an image and make a link, if it were not kept as text.
MARKUP = "</script><img src=x onerror=alert(1)><a href='x'>[b]%{y}"


@pytest.fixture(scope="session")
def hunted(tmp_path_factory):
    """The story with markup in a layer's name: recorded, then hunted with `--html hunt.html`."""
    folder = copy_case("story", tmp_path_factory.mktemp("hunted"))
    script = (folder / "story.py").read_text()
    script = script.replace(
        "self.head = nn.Linear(128, 10)", "self.add_module(N, nn.Linear(128, 10))"
    )
    script = script.replace(
        "self.head(self.body(pixels))", "self._modules[N](self.body(pixels))  # <b>"
    )
    (folder / "story.py").write_text(f"N = {MARKUP!r}\n{script}")
    (folder / "train.log").write_text(nanhunt(folder, "record", "--", "python", "story.py").stdout)
    assert nanhunt(folder, "report", "--html", "unhunted.html").returncode == 1
    assert nanhunt(folder, "hunt", "--html", "hunt.html").returncode == 1
    return folder


@pytest.fixture(scope="session")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on PATH (Debian: chromium, chromium-driver)")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in _FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium
