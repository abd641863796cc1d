"""The interactive HTML figure, tested in a real browser."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from convcli import conv_steps, pool_steps

pytestmark = pytest.mark.browser

NUMBERED = np.arange(1, 26).reshape(5, 5)
INPUT, KERNEL, OUTPUT, COL = range(4)  # the numbers of the figure's panels
BROWSER_FLAGS = [
    "--headless",
    "--window-size=1700,1200",
    "--disable-sync",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in BROWSER_FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium needs this to run as root.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class Page:
    """An HTML file that is open in the browser."""

    def __init__(self, browser, path):
        self.browser = browser
        browser.get(Path(path).absolute().as_uri())

    def actions(self):
        from selenium.webdriver import ActionChains

        return ActionChains(self.browser, duration=0)

    def find_all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def lit(self, panel):
        """Return the texts of a panel's highlighted boxes."""
        return [box.get_attribute("textContent") for box in self.find_all(f".lit[data-panel='{panel}']")]

    def working(self):
        """Return the arithmetic that is written below the panels."""
        return self.find_all(".working")[0].get_attribute("textContent")

    def point(self, panel, index):
        self.actions().move_to_element(self.find_all(f"[data-panel='{panel}']")[index]).perform()

    def press(self, *names):
        from selenium.webdriver import Keys

        self.actions().send_keys(*(getattr(Keys, name) for name in names)).perform()


@pytest.fixture
def page(cli, browser):
    np.save("<img src=x onerror=alert(1)>", NUMBERED)
    cli.ok("conv '<img src=x onerror=alert(1)>.npy' -k '1,0;0,-1' --figure page.html")
    yield Page(browser, "page.html")
    assert not browser.get_log("browser")


def test_the_page_loads_nothing_and_shows_a_file_name_as_text(page):
    assert page.browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not page.find_all("img")
    assert "<img src=x onerror=alert(1)>.npy" in page.find_all("body")[0].text


def test_pointing_at_an_output_lights_where_it_comes_from(page):
    page.point(OUTPUT, 15)
    assert page.lit(INPUT) == page.lit(COL) == ["19", "20", "24", "25"]
    assert page.working() == "output[3, 3] = 19×1 + 20×0 + 24×0 + 25×(-1) = -6"
    assert all(box.is_displayed() for box in page.find_all(".lit"))
    assert page.find_all(".lit rect")[0].value_of_css_property("fill") == "rgb(211, 232, 247)"


def test_pointing_at_an_input_lights_where_it_goes(page):
    page.point(INPUT, 6)
    assert page.lit(INPUT) == ["7"]
    assert page.lit(COL) == ["7"] * 4
    assert len(page.lit(OUTPUT)) == 4
    page.point(INPUT, 0)
    assert page.lit(KERNEL) == ["1"]
    assert len(page.lit(OUTPUT)) == 1


def test_keys_step_and_point(page):
    page.press("RIGHT", "RIGHT", "LEFT")
    assert page.lit(INPUT) == ["2", "3", "7", "8"]
    assert [box.text for box in page.find_all(f"[data-panel='{OUTPUT}']")[:3]] == ["-6", "-6", ""]
    page.press("END")
    assert page.working().startswith("output[3, 3]")
    page.press("TAB", "TAB", "TAB", "DOWN", "RIGHT")
    assert page.working().startswith("output[1, 1]")
    page.press("TAB", *["DOWN"] * 9)
    assert page.lit(INPUT) == ["12"]
    assert page.find_all(".pointed")[0].is_displayed()


def test_space_plays_the_animation(page):
    from selenium.webdriver.support.wait import WebDriverWait

    page.press("SPACE")
    assert page.find_all("[data-do=play]")[0].text == "Pause"
    WebDriverWait(page.browser, 20, 0.05).until(lambda _: not page.working().startswith("output[0, 0]"))


def test_two_figures_share_a_notebook(cli, browser):
    figures = [conv_steps([[1, 2], [3, 4]], [[1, 1], [1, 1]], transposed=True), pool_steps(NUMBERED, 2)]
    cells = "".join(f"<div>{figure._repr_html_()}</div>" for figure in figures)
    Path("book.html").write_text(f"<meta charset=utf-8>{cells}", "utf-8")
    page = Page(browser, "book.html")
    page.point(OUTPUT, 4)
    first, second = (element.get_attribute("textContent") for element in page.find_all(".working"))
    assert first == "output[1, 1] = 1×1 + 2×1 + 3×1 + 4×1 = 10"
    assert second == "output[0, 0] = max(1, 2, 6, 7) = 7"
