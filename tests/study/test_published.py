"""The published files follow from results/, and work. nbval checks the notebooks themselves."""

import html
import json
import re
import shlex
import tomllib

import pandas as pd
import papermill
import pytest
from support import ROOT, examples, python
from typer.testing import CliRunner

import loopcost
from loopcost.cli import app
from loopcost.study.parameters import Parameters
from publishing.files import derived_files

REPORT = ROOT / "docs" / "index.html"


def test_nothing_published_is_stale():
    def comparable(content):
        """Without syntax colouring, which changes with Pygments."""
        return re.sub(rb"</?span[^>]*>", b"", content)

    files = derived_files(ROOT)
    stale = [
        path.name for path, new in files.items() if comparable(path.read_bytes()) != comparable(new)
    ]
    assert not stale, "run `make publish`"
    assert set((ROOT / "figures").iterdir()) <= set(files)
    assert REPORT.stat().st_size < 3_500_000


def blocks(language):
    """The code that the page shows, as a reader would copy it."""
    found = re.findall(rf'(?s)<code class="language-{language}">(.*?)</code>', REPORT.read_text())
    return [html.unescape(re.sub(r"<[^>]*>", "", code)) for code in found]


@pytest.mark.codegen
@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.slow
def test_each_block_of_code_runs_when_it_is_pasted(half, tmp_path):
    shown = blocks("python")[half::2]
    assert len(shown) > 8
    run = (
        "import json, sys\nfor code in json.load(open('code')): exec(code, {'__name__': 'pasted'})"
    )
    (tmp_path / "code").write_text(json.dumps(shown))
    done = python("-c", run, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "A toy size" in done.stdout and "text/markdown" not in done.stdout


def test_each_command_on_the_page_is_one_that_exists():
    lines = "".join(blocks("sh")).replace("\\\n", " ").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    install, measure, report, install_for_a_gpu, measure_on_a_gpu, *reruns = commands
    assert install == ["pip", "install", "-c", "constraints.txt", "."]
    assert "jax[cuda" in project["optional-dependencies"][install_for_a_gpu[-1].strip(".[]")][0]
    for command, card in ((measure, []), (measure_on_a_gpu, ["--card", "H100"])):
        listed = CliRunner().invoke(app, [*command[1:], "--dry-run", *card])
        assert listed.exit_code == 0 and {"tile", "transformer"} <= set(listed.output.split())
        assert command[command.index("--out") + 1] == report[2]
    assert measure_on_a_gpu[measure_on_a_gpu.index("--device") + 1] == "gpu"
    assert len({written for _, _, written, *_ in reruns}) == 2
    for _, notebook, _, *options in reruns:
        given = dict(zip(options[1::3], options[2::3], strict=True))
        assert given.keys() <= papermill.inspect_notebook(str(ROOT / notebook)).keys()
        assert Parameters(**given).device == "auto"


def test_each_figure_can_be_taken_away():
    for png in (ROOT / "figures").glob("*.png"):
        data, svg = pd.read_csv(png.with_suffix(".csv")), png.with_suffix(".svg").read_text()
        assert list(data)[:3] == ["panel", "series", "kind"] and len(data)
        assert re.search(f"<text[^>]*>{re.escape(data.columns[3])}<", svg), png.name
        assert f'download="{png.stem}.csv"' in REPORT.read_text()
        words = " ".join(re.findall(r"<text[^>]*>([^<]*)", svg))
        kind_and_device = r"(?i)(measured|interpreted|compiled|predicted) (on|for)\b.*(EPYC|\d00)"
        assert re.search(kind_and_device, words), png.name
        assert "e+" not in png.with_suffix(".csv").read_text(), png.name
    assert 16384 in set(pd.read_csv(ROOT / "figures/pallas-slowdown-by-length.csv")["T"])
    tables = (ROOT / "figures/four-curves.md").read_text()
    assert tables.count("| kind") == 4 and "JAX 0." in tables
    assert f"loopcost {loopcost.__version__}." in tables
    assert f"## {loopcost.__version__}" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize(
    "name",
    ["README.md", pytest.param("docs/interface.md", marks=pytest.mark.codegen), "docs/results.md"],
)
@pytest.mark.slow
def test_the_manuals_examples_run(name):
    done = python("-c", "\n".join(examples(name)), cwd=ROOT)
    assert done.returncode == 0, done.stderr


def test_the_first_screen_and_the_four_curves_are_the_cards():
    costs = (ROOT / "README.md").read_text().partition("<!-- /readme-costs -->")[0]
    assert costs.count(" ms") == 6 and "Measured on NVIDIA H100" in costs
    curves = [
        pd.read_csv(file.with_suffix(".csv")) for file in (ROOT / "figures").glob("*-by-*.md")
    ]
    assert len(curves) == 4
    for curve in curves:
        assert set(curve.kind) == {"measured", "reported"}
        assert curve.source[curve.kind == "measured"].str.contains("H100").all()
        assert not curve.source[curve.kind == "reported"].str.contains("H100").any()


def test_every_column_is_documented():
    documented = re.findall(r"`(\w+)`", (ROOT / "docs/results.md").read_text())
    assert set(loopcost.results()) <= set(documented)


@pytest.mark.slow
def test_the_transformers_fixes_keep_the_loss_and_save_memory():
    done = python(ROOT / "examples/universal_transformer.py")
    losses, held = zip(*re.findall(r"loss (\S+) .* (\S+) MiB", done.stdout), strict=True)
    plain, unrolled, fixed = map(float, held)
    assert len(set(losses)) == 1 and unrolled < 0.75 * plain and fixed < plain / 4, done.stderr


def test_the_readmes_first_screen_has_the_costs_the_rerun_and_fuse():
    first = (ROOT / "README.md").read_text().partition("\n## ")[0]
    assert all(words in first for words in ("H100", "make report", "make test", "loopcost.fuse"))
    assert len(re.findall(r"\w\S*", re.sub(r"<!--.*?-->", "", first))) < 280


def test_the_manual_is_short():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    assert sum(len(page.read_text().split()) for page in pages) < 17_000


def test_each_line_that_the_benchmarks_give_for_a_table_makes_one(monkeypatch):
    monkeypatch.chdir(ROOT)
    setup, *lines = examples("docs/benchmarks.md")
    exec(setup, names := {})
    for line in lines:
        table = eval(line, names)
        assert len(table) > 3 and table.notna().any().all(), line


def test_each_file_and_name_in_the_architecture_exists():
    text = re.sub(r"(?s)```.*?```", "", (ROOT / "docs/architecture.md").read_text())
    folders = "src", "benchmarks", "tests"
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = set(re.findall(r"`([\w/]+\.py)`", text)) - {"cumulative_sum.py"}
    assert [n for n in named if not any(file.match(n) for file in files)] == []
    source = "".join(file.read_text() for file in files)
    classes = set(re.findall(r"`([A-Z][a-z]\w+)[`(.]", text))
    assert classes and [name for name in classes if f"class {name}" not in source] == []


def test_no_error_or_notice_is_left_in_the_prose():
    prose = re.sub(r"(?s)<(pre|style).*?</\1>|<[^>]*>", " ", REPORT.read_text())
    assert not re.findall(r"\w+Error|Not shown|is not shown|Not so in this run", prose)
    assert not re.findall(r"\d{6}\.py", REPORT.read_text())


def test_the_manuals_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        p.parent / to for p in pages for to in re.findall(r"\]\((?!https)([^)#]+)", p.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
    outside = [link for link in links if link.is_relative_to(ROOT / "docs") and ".." in link.parts]
    assert outside == [], "docs/ may be served alone"
