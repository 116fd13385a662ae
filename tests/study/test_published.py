"""The published files follow from results/, and work. nbval checks the notebooks themselves."""

import re
import shutil

import pytest
from support import ROOT, examples, missing, python

import loopcost
from loopcost.study.analysis import evidence
from loopcost.study.report import publish

REPORT = ROOT / "docs" / "index.html"


def test_nothing_published_is_stale():
    def comparable(content):
        """Without syntax colouring, which changes with Pygments."""
        return re.sub(rb"</?span[^>]*>", b"", content)

    files = publish.derived_files(ROOT)
    stale = [
        path.name for path, new in files.items() if comparable(path.read_bytes()) != comparable(new)
    ]
    assert not stale, "run `make publish`"
    assert set((ROOT / "figures").iterdir()) <= set(files)
    assert REPORT.stat().st_size < 5_000_000


@pytest.mark.parametrize("width", [1366, 375])
def test_the_report_loads_offline(width):
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("google-chrome") or shutil.which("chromium")):
        missing("needs Chromium or Chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(REPORT.as_uri())
        images = page.evaluate("[...document.images].map(i => i.naturalWidth > 0 && i.alt != '')")
        links = page.evaluate("[...document.links].map(a => a.getAttribute('href'))")
        anchors = page.evaluate("[...document.querySelectorAll('[id]')].map(e => '#' + e.id)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in requests if not url.startswith("data:")] == [REPORT.as_uri()]
    assert len(images) == len(list((ROOT / "figures").iterdir())) and all(images)
    assert {link for link in links if not link.startswith("https://")} <= set(anchors)


@pytest.mark.parametrize(
    "name",
    ["README.md", pytest.param("docs/interface.md", marks=pytest.mark.codegen), "docs/results.md"],
)
def test_the_manuals_examples_run(name):
    done = python("-c", "\n".join(examples(name)), cwd=ROOT)
    assert done.returncode == 0, done.stderr


def test_the_published_points_have_verdicts_for_todays_code():
    """Or every caption would say "not checked"."""
    results = evidence.load().query("jax == '0.12.1'")
    assert "unchecked" not in evidence.commits_by_verdict(results), "run `make publish`"


def test_every_column_is_documented():
    documented = re.findall(r"`(\w+)`", (ROOT / "docs/results.md").read_text())
    assert set(loopcost.results()) <= set(documented)


@pytest.mark.parametrize("name", ["pallas_loop", "mosaic_loop"])
def test_the_pallas_reproducer_runs(name):
    done = python(ROOT / f"examples/{name}.py")
    assert re.findall(r"^\w+", done.stdout, re.M) == ["python_loop", "fori_loop", "the_fix"], (
        done.stderr
    )


def test_the_transformers_fixes_keep_the_loss_and_save_memory():
    done = python(ROOT / "examples/universal_transformer.py")
    losses, held = zip(*re.findall(r"loss (\S+) .* (\S+) MiB", done.stdout), strict=True)
    plain, unrolled, fixed = map(float, held)
    assert len(set(losses)) == 1 and unrolled < 0.75 * plain and fixed < plain / 4, done.stderr


def test_the_readmes_first_command_comes_early():
    assert len((ROOT / "README.md").read_text().partition("make report")[0].split()) < 80


def test_the_report_is_short():
    html = re.sub(r"(?s)<(details|style|nav).*?</\1>", "", REPORT.read_text())
    assert html.count("<table") <= 14 and len(re.sub(r"<[^>]*>", "", html).split()) <= 4000


def test_the_manuals_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        p.parent / to for p in pages for to in re.findall(r"\]\((?!https)([^)#]+)", p.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
