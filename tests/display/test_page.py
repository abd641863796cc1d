"""The page, in a real browser."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from convcli import conv_steps, pool_steps

pytestmark = pytest.mark.browser

NUMBERED = np.arange(1, 26).reshape(5, 5)
INPUT, KERNEL, OUTPUT, COL = range(4)


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [
        "--headless",
        "--window-size=1700,1200",
        "--disable-sync",
        *quiet.split(),
        *["--no-sandbox"] * is_root,
    ]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class Page:
    def __init__(self, browser, path):
        from selenium.webdriver import ActionChains

        self.browser, self.actions = browser, lambda: ActionChains(browser, duration=0)
        browser.get(Path(path).absolute().as_uri())

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def lit(self, panel):
        return [each.get_attribute("textContent") for each in self.all(f".lit[data-panel='{panel}']")]

    def working(self):
        return self.all(".working")[0].get_attribute("textContent")

    def point(self, panel, index):
        self.actions().move_to_element(self.all(f"[data-panel='{panel}']")[index]).perform()

    def press(self, *names):
        from selenium.webdriver import Keys

        self.actions().send_keys(*(getattr(Keys, name) for name in names)).perform()


@pytest.fixture
def page(cli, browser):
    np.save("<img src=x onerror=alert(1)>", NUMBERED)
    cli.ok("conv '<img src=x onerror=alert(1)>.npy' -k '1,0;0,-1' --figure page.html")
    yield Page(browser, "page.html")
    assert not browser.get_log("browser")


def test_it_loads_nothing_and_a_name_is_text(page):
    assert page.browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not page.all("img") and "<img src=x onerror=alert(1)>.npy" in page.all("body")[0].text


def test_pointing_at_an_output_lights_where_it_comes_from(page):
    page.point(OUTPUT, 15)
    assert page.lit(INPUT) == page.lit(COL) == ["19", "20", "24", "25"]
    assert page.working() == "output[3, 3] = 19×1 + 20×0 + 24×0 + 25×(-1) = -6"
    assert all(each.is_displayed() for each in page.all(".lit"))
    assert page.all(".lit rect")[0].value_of_css_property("fill") == "rgb(211, 232, 247)"


def test_pointing_at_an_input_lights_where_it_goes(page):
    page.point(INPUT, 6)
    assert page.lit(INPUT) == ["7"] and page.lit(COL) == ["7"] * 4 and len(page.lit(OUTPUT)) == 4
    page.point(INPUT, 0)
    assert page.lit(KERNEL) == ["1"] and len(page.lit(OUTPUT)) == 1


def test_keys_step_and_point(page):
    page.press("RIGHT", "RIGHT", "LEFT")
    assert page.lit(INPUT) == ["2", "3", "7", "8"]
    assert [each.text for each in page.all(f"[data-panel='{OUTPUT}']")[:3]] == ["-6", "-6", ""]
    page.press("END")
    assert page.working().startswith("output[3, 3]")
    page.press("TAB", "TAB", "TAB", "DOWN", "RIGHT")
    assert page.working().startswith("output[1, 1]")
    page.press("TAB", *["DOWN"] * 9)
    assert page.lit(INPUT) == ["12"] and page.all(".pointed")[0].is_displayed()


def test_it_plays(page):
    from selenium.webdriver.support.wait import WebDriverWait

    page.press("SPACE")
    assert page.all("[data-do=play]")[0].text == "Pause"
    WebDriverWait(page.browser, 20, 0.05).until(lambda _: not page.working().startswith("output[0, 0]"))


def test_two_figures_share_a_notebook(cli, browser):
    figures = [conv_steps([[1, 2], [3, 4]], [[1, 1], [1, 1]], transposed=True), pool_steps(NUMBERED, 2)]
    Path("book.html").write_text(
        "<meta charset=utf-8>" + "".join(f"<div>{each._repr_html_()}</div>" for each in figures), "utf-8"
    )
    page = Page(browser, "book.html")
    page.point(OUTPUT, 4)
    first, second = (each.get_attribute("textContent") for each in page.all(".working"))
    assert first == "output[1, 1] = 1×1 + 2×1 + 3×1 + 4×1 = 10" and second == "output[0, 0] = max(1, 2, 6, 7) = 7"
