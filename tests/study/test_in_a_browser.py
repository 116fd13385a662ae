"""The published report, as a reader meets it on a laptop and on a phone."""

import io
import re
import shutil
from contextlib import contextmanager

import nbformat
import numpy as np
import pytest
from PIL import Image
from support import ROOT, missing

from loopcost.study.display import chart

REPORT = ROOT / "docs" / "index.html"
LAPTOP, PHONE = 1366, 390
UNFOLD_ALL = "document.querySelectorAll('.cell > details, .section').forEach(d => d.open = true)"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("google-chrome") or shutil.which("chromium")):
        missing("needs Chromium or Chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@contextmanager
def opened(browser, width, anchor="", **options):
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(REPORT.as_uri() + anchor)
    yield page
    page.close()
    assert [url for url in requests if not url.startswith("data:")] == [REPORT.as_uri()]


def is_on_the_screen(locator):
    return locator.is_visible() and 0 <= locator.bounding_box()["y"] < 800


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_the_report_can_be_read_offline(browser, width):
    with opened(browser, width) as page:
        page.evaluate(UNFOLD_ALL)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        images = page.evaluate("""[...document.images].map(image => {
            const source = image.previousElementSibling;
            const drawn = matchMedia(source.media).matches ? source : image;
            const box = image.getBoundingClientRect();
            const scale = box.width / drawn.getAttribute('width');
            return [image.naturalWidth, image.alt, box.right, scale];
        })""")
    assert len(images) == len(list((ROOT / "figures").glob("*.png")))
    for loaded, alt, right, scale in images:
        smallest_px = scale * chart.SMALLEST_FONT_PT * chart.PIXELS_AN_INCH / 72
        assert loaded and right <= width and smallest_px >= 10, alt
        assert re.match(r"\w+ of .+ against .+\d", alt)


def test_each_link_works_when_docs_is_served_alone(browser):
    with opened(browser, LAPTOP) as page:
        links = page.evaluate("[...document.links].map(a => a.getAttribute('href'))")
        anchors = page.evaluate("[...document.querySelectorAll('[id]')].map(e => '#' + e.id)")
    local = {link for link in links if not link.startswith(("https://", "data:"))}
    files = {link.partition("#")[0] for link in local - set(anchors)}
    assert "interface.md" in files and files <= {file.name for file in REPORT.parent.iterdir()}


def test_a_chapters_notebook_can_be_downloaded(browser):
    with opened(browser, LAPTOP) as page, page.expect_download() as downloading:
        page.get_by_text("traffic.ipynb").last.click()
        downloaded = nbformat.read(downloading.value.path(), 4)
    ours = nbformat.read(ROOT / "notebooks/traffic.ipynb", 4)
    assert [cell.source for cell in downloaded.cells] == [cell.source for cell in ours.cells]


@pytest.mark.parametrize(
    "title", ["Its cause, in traffic", "Rerun it", "Which loop should I write?"]
)
def test_on_a_phone_the_contents_stay_in_reach(browser, title):
    with opened(browser, PHONE, "#methods") as page:
        assert is_on_the_screen(page.locator(".jump summary"))
        page.locator(".jump summary").click()
        page.locator(".jump a", has_text=title).click()
        assert is_on_the_screen(page.get_by_role("heading", name=title))
        assert not page.locator(".jump a").first.is_visible()


@pytest.mark.parametrize("thread", [0, 1])
def test_code_to_paste_lands_on_the_fix_even_without_a_script(browser, thread):
    with opened(browser, PHONE, java_script_enabled=False) as page:
        page.locator("header").get_by_text("Code to paste").nth(thread).click()
        assert is_on_the_screen(page.locator(".bare pre", has_text="the_fix").nth(thread))


def test_a_link_opens_the_folded_section_that_it_leads_to(browser):
    with opened(browser, PHONE, "#small_loops-Unrolling") as page:
        assert is_on_the_screen(page.get_by_text("On a CPU it can also harm."))


def test_the_theme_follows_the_readers(browser):
    def lightness(scheme, part):
        with opened(browser, PHONE, color_scheme=scheme) as page:
            colour = page.evaluate(f"getComputedStyle(document.body).{part}")
        return sum(map(int, re.findall(r"\d+", colour))) / 3

    assert lightness("dark", "backgroundColor") < 50 < 200 < lightness("dark", "color")
    assert lightness("light", "color") < 50 < 200 < lightness("light", "backgroundColor")


def contrast(first, second):
    """As WCAG defines it, between two colours of three bytes."""

    def luminance(colour):
        parts = np.array(colour) / 255
        linear = np.where(parts <= 0.04045, parts / 12.92, ((parts + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    darker, lighter = sorted(map(luminance, (first, second)))
    return lighter / darker


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_label_of_a_figure_stands_out_from_its_paper(browser, scheme):
    figures = "".join(file.read_text() for file in (ROOT / "figures").glob("*.svg"))
    inks = sorted(set(re.findall(r"<text[^>]*fill: (#\w{6})", figures)))
    swatches = "".join(
        f'<div class="chart" style="height: 10px; background: {colour}"></div>'
        for colour in ["white", *inks]
    )
    with opened(browser, PHONE, color_scheme=scheme) as page:
        page.evaluate("html => document.body.innerHTML = `<main>${html}</main>`", swatches)
        shot = Image.open(io.BytesIO(page.locator("main").screenshot())).convert("RGB")
    paper, *shown = (shot.getpixel((5, y)) for y in range(5, 10 * len(inks) + 10, 10))
    assert len(inks) > 5 and min(contrast(ink, paper) for ink in shown) >= 4.5


def test_a_label_breaks_only_between_words():
    assert chart.wrapped("loopcost.while_loop unroll=2", 16) == "loopcost.while_loop\nunroll=2"
    assert chart.wrapped("a long two-level scan", 12) == "a long\ntwo-level\nscan"
    assert max(map(len, chart.wrapped("x" * 60, 16).split())) == chart.LONGEST_WORD


def test_the_open_text_is_short(browser):
    with opened(browser, LAPTOP) as page:
        words = (page.inner_text("header") + " " + page.inner_text("main")).split()
    assert len(words) < 3500
