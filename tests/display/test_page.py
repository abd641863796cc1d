"""The interactive HTML figure, tested in a real browser."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from convcli import conv_steps, pool_steps
from tests.display import pointing_reference

pytestmark = pytest.mark.browser

NUMBERED = np.arange(1, 26).reshape(5, 5)
SAMPLES = Path(__file__).parents[2] / "samples"
INPUT, KERNEL, OUTPUT, COL = range(4)  # the numbers of the figure's panels
LAPTOP, PHONE = (1280, 720), (390, 700)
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


@pytest.fixture(autouse=True)
def no_script_errors(browser):
    yield
    assert not browser.get_log("browser")


class Page:
    """An HTML file that is open in the browser."""

    def __init__(self, browser, path, size=(1600, 1000), scheme="light"):
        self.browser = browser
        self.run = browser.execute_script
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        browser.get(Path(path).absolute().as_uri())

    def actions(self):
        from selenium.webdriver import ActionChains

        return ActionChains(self.browser, duration=0)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def find_all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def cells(self, panel, selector="[data-key]"):
        return self.find_all(".panel")[panel].find_elements("css selector", selector)

    def lit(self, panel):
        """Return the texts of a panel's highlighted boxes."""
        return [box.get_attribute("textContent") for box in self.cells(panel, ".lit")]

    def working(self):
        """Return the arithmetic that is written below the panels."""
        return self.find(".working").text

    def caption(self):
        return self.find(".caption").text

    def button(self, command):
        return self.find(f"[data-do={command}]")

    def point(self, panel, index):
        self.actions().move_to_element(self.cells(panel)[index]).perform()

    def press(self, *names):
        from selenium.webdriver import Keys

        self.actions().send_keys(*(getattr(Keys, name) for name in names)).perform()

    def wait_until(self, condition):
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.browser, 20, 0.05).until(lambda _: condition())

    def is_in_view(self, element):
        """Tell whether an element is inside the window, with nothing over its last line."""
        script = """const box = [...arguments[0].getClientRects()].at(-1);
            return [box.top + 3, box.bottom - 3].every((y) =>
                [box.left + 3, box.right - 3].every((x) => arguments[0].contains(document.elementFromPoint(x, y))))"""
        return self.run(script, element)


@pytest.fixture
def page(cli, browser):
    np.save("<img src=x onerror=alert(1)>", NUMBERED)
    cli.ok("conv '<img src=x onerror=alert(1)>.npy' -k '1,0;0,-1' --figure page.html")
    return Page(browser, "page.html")


def test_the_page_loads_nothing_and_shows_a_file_name_as_text(page):
    assert page.run("return performance.getEntriesByType('resource').length") == 0
    assert not page.find_all("img")
    assert "<img src=x onerror=alert(1)>.npy" in page.find("body").text


def test_an_exercise_asks_and_never_answers(cli, browser):
    cli.ok("conv '1,2,0;4,9,6;7,3,5' -k '10,0;0,-1' --blank --delay 0.05 --figure page.html")
    page = Page(browser, "page.html")
    page.point(OUTPUT, 3)
    assert page.working() == "What is output[1, 1]?" and page.lit(INPUT) == ["9", "6", "3", "5"]
    page.button("play").click()
    page.wait_until(lambda: page.caption() == "position 4 of 4")
    assert not any(box.text for panel in (OUTPUT, COL) for box in page.cells(panel))


# Layout.

LARGE_FIGURES = [
    f"conv {SAMPLES}/keras_3ch.npy --size 3 --filters 3 --pad 1 --bias 1 --activation relu",
    f"conv {SAMPLES}/keras_3ch.npy --size 2 --filters 2 --dout ones",
    f"conv {SAMPLES}/photo.jpg -k 'gaussian(1)'",
]


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
@pytest.mark.parametrize("line", LARGE_FIGURES, ids=["channels", "backward", "photo"])
def test_the_controls_and_the_result_stay_in_view(cli, browser, line, size):
    cli.ok(f"{line} --figure page.html")
    page = Page(browser, "page.html", size)
    page.run("document.querySelector('.working').style.fontFamily = 'monospace'")  # a wide font
    page.button("next").click()
    for top in (0, 400, 10_000):
        page.run("scrollTo(0, arguments[0])", top)
        result = page.find_all(".working span")[-1]
        assert all(map(page.is_in_view, [*page.find_all(".controls button"), page.find(".caption"), result]))
    assert page.run("return document.documentElement.scrollWidth <= innerWidth")


def test_digits_keep_their_size_in_a_narrow_window(cli, browser):
    """Zooming in makes the window narrower too, so it enlarges digits only if they do not shrink with the window."""
    cli.ok(f"{LARGE_FIGURES[0]} --figure page.html")
    script = """const range = new Range();
        range.selectNodeContents(document.querySelector("[data-key]"));
        return range.getBoundingClientRect().height"""
    heights = {Page(browser, "page.html", size).run(script) for size in (LAPTOP, PHONE, (195, 350))}
    assert len(heights) == 1 and heights.pop() >= 16


def test_a_cell_that_the_keys_reach_is_not_hidden_behind_the_sum(cli, browser):
    cli.ok(f"{LARGE_FIGURES[2]} --figure page.html")
    page = Page(browser, "page.html", PHONE)
    page.press(*["TAB"] * 4)
    for key in [*["DOWN"] * 9, *["RIGHT"] * 9, "TAB", "TAB", "TAB", *["UP"] * 2]:
        page.press(key)
        assert page.is_in_view(page.find(".pointed"))


def brightness(page, element, name):
    """Return the relative luminance of a colour, as WCAG defines it."""
    script = """const context = new OffscreenCanvas(1, 1).getContext("2d");
        context.fillStyle = getComputedStyle(arguments[0])[arguments[1]];
        context.fillRect(0, 0, 1, 1);
        return [...context.getImageData(0, 0, 1, 1).data]"""
    rgb = np.array(page.run(script, element, name)[:3]) / 255
    return np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4) @ (0.2126, 0.7152, 0.0722)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_follows_the_colour_scheme_and_stays_readable(cli, browser, scheme):
    cli.ok("conv '1,2;3,4' -k '1,0;0,-1' --pad 1 --dout ones --figure page.html")
    page = Page(browser, "page.html", scheme=scheme)
    background = brightness(page, page.find(".convcli-figure"), "backgroundColor")
    assert (background < 0.1) == (scheme == "dark")
    pairs = [(text, background) for text in page.find_all("strong, .note, .working span")]
    pairs += [(box, brightness(page, box, "backgroundColor")) for box in page.find_all(".lit")]
    for element, behind in pairs:
        darker, lighter = sorted([brightness(page, element, "color"), behind])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5


def test_the_page_says_what_the_panels_are(cli, page):
    legends = " ".join(legend.text for legend in page.find_all(".legend"))
    assert "col: Each row is one window" in legends and "im2col" in legends and "col_W: The kernel" in legends
    cli.ok("pool '1,2;3,4' --dout 1 --figure backward.html")
    assert "dout: The gradient of the loss" in Page(page.browser, "backward.html").find(".legend").text


# Pointing.


def test_pointing_at_an_output_lights_where_it_comes_from(page):
    page.point(OUTPUT, 15)
    assert page.lit(INPUT) == page.lit(COL) == ["19", "20", "24", "25"]
    assert page.working() == "output[3, 3] = 19×1 + 20×0 + 24×0 + 25×(-1) = -6"
    assert all(box.is_displayed() for box in page.find_all(".lit"))
    assert page.find(".lit").value_of_css_property("background-color") == "rgba(211, 232, 247, 1)"


def test_pointing_at_an_input_lights_where_it_goes(page):
    page.point(INPUT, 6)
    assert page.lit(INPUT) == ["7"]
    assert page.lit(COL) == ["7"] * 4
    assert len(page.lit(OUTPUT)) == 4
    page.point(INPUT, 0)
    assert page.lit(KERNEL) == ["1"]
    assert page.working() == "input[0, 0] is used to compute output[0, 0]."


POINT_AT_EVERY_CELL = """const cells = [...document.querySelectorAll("[data-key]")];
return cells.map((cell) => {
  cell.dispatchEvent(new PointerEvent("pointermove", { bubbles: true }));
  return {
    text: cell.textContent,
    lit: cells.flatMap((other, index) => (other.matches(".lit") ? [index] : [])),
    letters: cells.flatMap((other, index) => (other.dataset.letter ? [[index, other.dataset.letter]] : [])),
    lines: [...document.querySelectorAll(".working p")].map((line) => line.textContent),
  };
})"""
WINDOWS = {
    "reflected": {"stride": (1, 1), "dilation": (1, 1), "pad": ((1, 1), (2, 0)), "mode": "reflect"},
    "dilated": {"stride": (2, 1), "dilation": (1, 2), "pad": ((1, 0), (1, 1)), "mode": "zeros"},
}


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("kind", pointing_reference.KINDS)
def test_pointing_at_every_cell(cli, browser, random, kind, is_backward, window):
    channels = 2 if window == "dilated" else 1
    example = pointing_reference.Example(kind, is_backward, channels, (4, 4), (2, 3), WINDOWS[window], random)
    example.steps.save("page.html")
    boxes = list(example.figure.every_box())
    observed = {}
    for box, cell in zip(boxes, Page(browser, "page.html").run(POINT_AT_EVERY_CELL), strict=True):
        lit = {boxes[index].key for index in cell["lit"]}
        letters = {boxes[index].key: letter for index, letter in cell["letters"]}
        seen = pointing_reference.Seen(lit, cell["lines"], letters)
        assert cell["text"] == box.text and observed.setdefault(box.key, seen) == seen
    example.check(observed)


# Controls.


def test_keys_step_and_point(page):
    page.press("RIGHT", "RIGHT", "LEFT")
    assert page.lit(INPUT) == ["2", "3", "7", "8"] and page.caption() == "position 2 of 16"
    assert [box.text for box in page.cells(OUTPUT)[:3]] == ["-6", "-6", ""]
    page.press("END")
    assert page.working().startswith("output[3, 3]")
    page.press(*["TAB"] * 6, "DOWN", "RIGHT")
    assert page.working().startswith("output[1, 1]")
    page.press("TAB", *["DOWN"] * 9)
    assert page.lit(INPUT) == ["12"]
    assert page.find(".pointed").is_displayed()
    page.press("ESCAPE", "LEFT")
    assert page.caption() == "position 15 of 16"


def test_next_reaches_every_filter(cli, browser):
    np.save("x", np.arange(81).reshape(9, 9))
    cli.ok("conv x.npy --size 3 --filters 2 --figure page.html")
    script = """return Array.from({ length: 98 }, () => {
        document.querySelector("[data-do=next]").click();
        return [".caption", ".working"].map((name) => document.querySelector(name).textContent) })"""
    seen = {
        (caption, re.match(r"output\[(.*?)\]", text)[1]) for caption, text in Page(browser, "page.html").run(script)
    }
    assert seen == {
        (f"filter {filter}, position {7 * row + column + 1} of 49", f"{row}, {column}, {filter}")
        for filter, row, column in np.ndindex(2, 7, 7)
    }


def test_space_plays_after_a_click_on_next(page):
    page.button("next").click()
    page.press("SPACE")
    assert page.button("play").text == "Pause"
    page.wait_until(lambda: page.caption() != "position 2 of 16")
    page.press("SPACE")
    assert page.button("play").text == "Play"


def test_keys_work_after_a_click_outside_the_figure(page):
    page.actions().move_to_element_with_offset(page.find(".help"), 0, 60).click().perform()
    assert page.run("return document.activeElement === document.body")
    page.press("END")
    assert page.caption() == "position 16 of 16"


def test_the_pointer_may_cross_the_cells_on_its_way_to_pause(page):
    page.button("play").click()
    page.point(INPUT, 3)
    assert page.button("play").text == "Pause" and not page.find_all(".pointed")
    page.button("play").click()
    assert page.button("play").text == "Play"


def test_a_click_on_a_cell_pauses_and_explains_it(page):
    page.button("play").click()
    page.cells(OUTPUT)[15].click()
    assert page.button("play").text == "Play" and page.working().startswith("output[3, 3]")


def test_later_rows_of_col_can_be_reached(page):
    def shown_rows():
        return [label.text for label in page.cells(COL, "[scope=row]") if label.text]

    assert shown_rows()[0] == "0,0"
    page.button("later").click()
    assert shown_rows() == [f"{row},{column}" for row in (2, 3) for column in range(4)]
    assert page.find(".page-number").text == "page 2 of 2"
    page.button("earlier").click()
    assert shown_rows()[0] == "0,0"

    page.cells(OUTPUT)[15].click()
    page.press("TAB")
    assert page.find(".pointed") in page.cells(COL) and shown_rows()[0] == "2,0"


# Inside another page.


def test_two_figures_share_a_notebook(cli, browser):
    figures = [conv_steps([[1, 2], [3, 4]], [[1, 1], [1, 1]], transposed=True), pool_steps(NUMBERED, 2)]
    cells = "".join(f"<div>{figure._repr_html_()}</div>" for figure in figures)
    Path("book.html").write_text(f"<meta charset=utf-8>{cells}", "utf-8")
    page = Page(browser, "book.html")
    page.point(OUTPUT, 0)
    first, second = (element.text for element in page.find_all(".working"))
    assert first == "output[0, 0] = 1×1 = 1"
    assert second == "output[0, 0] = max(1, 2, 6, 7) = 7"


def test_a_pasted_page_and_its_host_leave_each_other_alone(page):
    size = page.cells(INPUT)[0].size
    style = "<style>main table tr:nth-child(n) td { padding: 40px } .panel { display: none }</style>"
    host = f"<!doctype html><meta charset=latin1>{style}<main><input><p class='lit note'>text</p>"
    Path("host.html").write_text(host + Path("page.html").read_text("utf-8"), "utf-8")
    page = Page(page.browser, "host.html", scheme="dark")
    assert page.cells(INPUT)[0].size == size and "×" in page.working()
    assert page.find("main > p").value_of_css_property("color") == "rgba(0, 0, 0, 1)"
    page.find("input").send_keys("a b")
    page.press("END")
    assert page.find("input").get_attribute("value") == "a b" and page.caption() == "position 1 of 16"
    page.find(".heading").click()
    page.press("END")
    assert page.caption() == "position 16 of 16"
