"""Any run gives a true report. These are the published run, cut down, relabelled or broken."""

import json
import re
from base64 import b64encode
from functools import cache

import nbformat
import pandas as pd
import pytest
from support import ROOT

from loopcost.study.analysis import blind, evidence, predictions, select, standings
from loopcost.study.display import captions, chart, missing, show
from loopcost.study.report import links, page
from publishing import blind_predictions, files, summaries

FULL, TRIALS = ROOT / "results/cpu-jax-0.12.1", ROOT / "results/trials-jax-0.12.1"
OUR_SCRIPT = (ROOT / "src/loopcost/study/report/page.js").read_text()
MARKUP = "<script>alert(1)</script> [a](https://b.c) ![a](b) `a` **a** | $\\a$"


def altered(folder, change, **machine):
    """`change` takes a point, and returns the points to store in its place."""
    header = json.loads((FULL / "run.json").read_text())
    header["machine"] |= machine
    folder.mkdir(exist_ok=True)
    (folder / "run.json").write_text(json.dumps(header))
    stored = "".join((run / "points.jsonl").read_text() for run in (FULL, TRIALS))
    points = map(json.loads, stored.splitlines())
    timed = (point for point in points if "card" not in point["params"])
    lines = [json.dumps(new) for point in timed for new in change(point)]
    (folder / "points.jsonl").write_text("\n".join(lines) + "\n")
    return evidence.load(folder)


def render(results, folder, monkeypatch):
    """Run every cell that reads the results, in this process, and render the page."""
    outputs = []

    def display(data, metadata, raw):
        data = {k: b64encode(v).decode() if isinstance(v, bytes) else v for k, v in data.items()}
        outputs.append(nbformat.v4.new_output("display_data", data, metadata=metadata))

    def saved(self, figure, form):
        assert not [ax for ax in figure.axes if "nan" in ax.get_ylabel().split()]
        return form.encode()

    for module in (show, chart):
        monkeypatch.setattr(module, "display", display)
    monkeypatch.setattr(show, "_is_in_a_notebook", lambda: True)
    monkeypatch.setattr(chart.Chart, "_saved", saved)
    monkeypatch.setattr("loopcost.study.notebook.results", lambda *_, **__: results)
    for chapter in page.CHAPTERS:
        notebook, names = nbformat.read(ROOT / "notebooks" / f"{chapter}.ipynb", 4), {}
        notices = missing.Notices()
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            tags, outputs[:] = cell.metadata.get("tags", []), []
            if "live" not in tags:
                with notices.instead_of_errors():
                    exec(cell.source, names)
                    assert outputs or {"parameters", "setup", "quiet"} & set(tags), cell.source
            cell.outputs = list(outputs)
        nbformat.write(notebook, folder / f"{chapter}.ipynb")
    rendered = page.render(folder, folder)
    assert headings(rendered.html) == headings((ROOT / "docs/index.html").read_text())
    text = rendered.html.replace(f"<script>\n{OUR_SCRIPT}\n</script>", "")
    text = re.sub(r"(?s)<(pre|style).*?</\1>|<(img|source|a download)[^>]*>", "", text)
    assert not re.findall(r".{0,80}\b(?:nan|inf|None)\b", text.replace("(h, None)", ""))
    return text, set(rendered.figures)


def headings(html):
    return re.findall(r"<h[23][^>]*>(.*?)</h", html)


def test_two_points_from_a_gpu_whose_name_is_markup_stand_beside_the_cpus_curves(
    tmp_path, monkeypatch
):
    def two(point):
        params = point["params"]
        is_kept = params.get("sweep") == "length" and params["T"] in (2048, 8192)
        return [point] if is_kept else []

    altered(tmp_path / "gpu", two, platform="gpu", device=MARKUP, xla_flags=MARKUP)
    results = evidence.load(FULL, tmp_path / "gpu")
    rows = select.on_each_device(
        results.query("experiment == 'tile' and sweep == 'length'"), "Python loop"
    )
    assert [case["T"].nunique() for _, case in select.cases(rows)] == [2, 6, 6]
    text, figures = render(results, tmp_path, monkeypatch)
    assert (
        "This report has your own times" in text
        and "&lt;script&gt;alert(1)&lt;/script&gt; [a](https://b.c)" in text
    )
    assert "<script" not in text and 'href="https://b.c' not in text
    assert (
        "time at T=8,192" in text
        and {"pallas-slowdown-by-length.png", "transformer-by-unroll.png"} <= figures
    )


def test_a_run_split_in_two_is_the_whole_and_the_newest_try_counts(tmp_path):
    def half(parity):
        places = iter(range(10**6))
        return lambda point: [point] if next(places) % 2 == parity else []

    def figures(results):
        return results.drop(columns="folder")

    whole = altered(tmp_path / "whole", lambda point: [point])
    altered(tmp_path / "odd", half(1)), altered(tmp_path / "even", half(0))
    pd.testing.assert_frame_equal(
        figures(evidence.load(tmp_path / "odd", tmp_path / "even")), figures(whole)
    )

    def slower(when):
        def change(point):
            records = [r | {"samples_s": [7.0] * 5} for r in point["records"]]
            is_kept = point["experiment"] == "simulator"
            return [point | {"finished": when, "records": records}] if is_kept else []

        return change

    for when, counts in (("2001-01-01T00:00:00+00:00", False), ("2101-01-01T00:00:00+00:00", True)):
        altered(tmp_path / "again", slower(when))
        rows = evidence.load(tmp_path / "again", tmp_path / "whole").query(
            "experiment == 'simulator' and is_own"
        )
        assert (rows.seconds == 7).all() == counts and len(rows) == 4


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.slow
def test_a_failed_baseline_or_variant_is_told_where_its_figure_would_be(
    tmp_path, monkeypatch, place
):
    def broken(point):
        records = point["records"]
        if len(records) > place:
            kept = {
                name: records[place][name]
                for name in ("variant", "family", "options")
                if name in records[place]
            }
            records[place] = kept | {"status": "timed out", "detail": "not done within 90 s"}
        return [] if point["experiment"] in ("harness", "tuning", "guard") else [point]

    text, figures = render(altered(tmp_path, broken), tmp_path, monkeypatch)
    what = ["Left out: Python loop", "Left out: fori_loop"][place]
    assert re.search(what + r" at T=\d+[^<]*timed out \(not done within 90 s\)", text)
    assert "pallas-slowdown-by-length.png" in figures, "the published card's curves remain"


def test_two_widths_are_both_shown_and_a_tpu_is_no_cpu(tmp_path, monkeypatch):
    def two_widths(point):
        wider = point | {"params": point["params"] | {"width": 256}}
        return [point, wider] if point["experiment"] == "transformer" else []

    results = altered(tmp_path, two_widths, platform="tpu", device="TPU v5")
    text, _ = render(results, tmp_path, monkeypatch)
    assert "width 96," in text and "width 256," in text and "measured on TPU v5" in text
    assert "on a CPU, TPU" not in text


def test_what_a_run_lacks_is_borrowed_and_prose_is_shown_only_with_its_figure(
    tmp_path, monkeypatch
):
    def kept(point):
        if point["experiment"] == "halting":
            records = [r for r in point["records"] if "unroll" not in r["variant"]]
            return [point | {"records": records}]
        return [point] if point["params"].get("sweep") == "length" else []

    text, figures = render(altered(tmp_path, kept), tmp_path, monkeypatch)
    assert "On a CPU, interpreted, <code>fori_loop" in text and "On the H100, <code>fori" in text
    assert {"pallas-slowdown-by-unroll.png", "fuse-by-size.png"} <= figures
    assert "in a published run" in text and "Stopping at step 1, " not in text
    # The page is outside the checkout, so the manual is named and not linked.
    assert "interface (docs/interface.md)" in text and 'href="../' not in text


def test_a_claim_about_fuse_takes_its_rows_from_its_own_kind_of_device(tmp_path, monkeypatch):
    def of_fuse(point):
        return [point] if point["experiment"] in ("fusion", "fuse_sizes", "whole_fits") else []

    for platform, device, shown in (("gpu", "Card 9", True), ("cpu", "Chip 9", False)):
        results = altered(tmp_path / platform, of_fuse, platform=platform, device=device)
        text, _ = render(results, tmp_path, monkeypatch)
        on_a_cpu = text.partition('id="small_loops"')[2].partition('id="small_loops-On-a-GPU"')[0]
        assert (device in on_a_cpu) != shown and "H100" not in on_a_cpu
        of_the_table = text.partition("Microseconds for a step. ")[2].partition("<table")[0]
        assert (device if shown else "H100") in of_the_table


def test_the_projects_address_comes_from_one_setting(monkeypatch, tmp_path):
    assert links.on_the_page("../docs/a.md#b", ROOT / "out/quick") == "../../docs/a.md#b"
    monkeypatch.setattr(links, "PROJECT_ADDRESS", "https://example.org/loopcost")
    html = page.render(ROOT / "notebooks", tmp_path).html
    assert 'git clone <a href="https://example.org/loopcost">' in html
    assert 'href="https://example.org/loopcost/blob/HEAD/docs/interface.md"' in html


@pytest.mark.parametrize(("commit", "said"), [(None, ""), ("abc1234", ", commit abc1234")])
def test_a_caption_gives_the_date_and_the_commit_of_its_run(tmp_path, commit, said):
    about = {"commit": commit, "finished": "2031-02-03T04:05:06+00:00"}
    results = altered(tmp_path, lambda p: [p | about] if p["experiment"] == "simulator" else [])
    caption = captions.source(results.query("is_own"))
    assert caption == f"measured on a CPU, AMD EPYC, JAX 0.12.1, 2031-02-03{said}"


def test_a_contrary_run_is_told_beside_each_claim(tmp_path, monkeypatch):
    def slow_library(point):
        for record in point["records"]:
            if (
                record["variant"].startswith(("loopcost", "float32 scalar"))
                and "samples_s" in record
            ):
                record["samples_s"] = [1000 * s for s in record["samples_s"]]
        return [point] if point["experiment"] in ("tile", "benchmark", "halting") else []

    real = predictions.kernel_seconds
    monkeypatch.setattr(predictions, "kernel_seconds", lambda code, card: 3 * real(code, card))
    text, _ = render(altered(tmp_path, slow_library, platform="gpu"), tmp_path, monkeypatch)
    denied = re.findall(r"Not so in this run.</strong> (\w+ \w+)", text)
    assert {"Measured on", "On AMD", "At the", "Its median", "At worst"} <= set(denied)
    with pytest.raises(ValueError, match=r"(?s)contradict the prose.*halting.ipynb: .*At worst"):
        files.require_true_prose(tmp_path)


@cache
def published():
    return evidence.load()


def test_nothing_compiled_or_predicted_is_called_measured():
    code = predictions.one_block_code(published())
    assert captions.source(code).startswith("compiled for the H100")
    assert captions.source(predictions.over_plain_scan(code)).startswith(
        "predicted from code compiled"
    )


@pytest.mark.parametrize(
    "name", ["results/cpu-jax-0.11.2", "tests/stored/format-2", "tests/stored/format-3"]
)
def test_an_older_format_gives_its_curve_and_its_commit(name):
    results = evidence.load(ROOT / name)
    sweep = results.query("is_own and experiment == 'transformer' and sweep == 'depth'")
    rows = select.on_each_device(sweep, "lax.scan")
    assert rows.ratio.notna().all() and rows.n.nunique() > 1
    assert captions.source(rows).endswith(f"commit {rows.commit.iloc[0]}")


def test_a_baseline_labelled_as_in_format_1_gives_the_same_curve():
    sweep = published().query("experiment == 'transformer' and sweep == 'unroll'")
    spelt_out = {"lax.scan": "lax.scan unroll=1"}
    released = sweep.replace({"variant": spelt_out, "baseline": spelt_out})
    curves = [list(select.leading(rows, "lax.scan").ratio) for rows in (released, sweep)]
    assert curves[0] == curves[1]


def test_unrolling_is_scored_against_the_same_setting_rolled():
    rows = standings.scan_benchmark(published()).query("workload == 'wave'")
    time = rows.set_index("variant").ratio
    over = summaries.over_rolled(rows).set_index("variant").over
    for unrolled, rolled in {
        "loopcost.scan unroll=8": "loopcost.scan",
        "loopcost.scan block=4": "loopcost.scan",
        "loopcost.scan hoist=True unroll=4": "loopcost.scan hoist=True",
        "loopcost.scan memory=ample unroll=4": "lax.scan",
    }.items():
        assert over[unrolled] == pytest.approx(time[unrolled] / time[rolled])


def as_if_timed(experiment, jax):
    """A card that has run nothing yet, and on which every program takes for ever."""
    code = published().query(
        "experiment == @experiment + '_code' and device == 'H100' and jax == @jax "
        "and sweep not in ['mosaic', 'both written out']"
    )
    timed = {"experiment": experiment, "sweep": "length", "platform": "gpu", "kind": "measured"}
    return code.assign(**timed, device="NVIDIA H200", run="made up", seconds=1e9)


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The published counts alone, with the predictions that they give before any card has run."""
    counts = published().query("kind == 'compiled'")
    blind_predictions.for_cards(counts).to_csv(tmp_path / "blind.csv", index=False)
    monkeypatch.setattr("loopcost.shipped.PREDICTIONS", tmp_path / "blind.csv")
    return counts


@pytest.mark.parametrize("experiment", ["tile", "transformer"])
def test_a_card_scores_the_blind_predictions_of_its_own_jax(compiled, experiment):
    def scored(jax):
        found = blind.scored(pd.concat([compiled, as_if_timed(experiment, jax)]))
        assert len(found) > 5 and set(found.jax) == {jax} and (found.error > 1e9).all()
        return found.predicted_s.head(5).tolist()

    assert scored("0.11.2") != scored("0.12.1") or experiment == "tile"
    with pytest.raises(select.NotMeasuredError):
        blind.scored(as_if_timed(experiment, "0.12.1").assign(jax="0.10.2"))


def test_only_the_predictions_that_a_card_has_run_are_frozen(compiled, monkeypatch):
    real = blind_predictions.for_cards
    monkeypatch.setattr(blind_predictions, "for_cards", lambda r: real(r).assign(predicted_s=0))
    timed = as_if_timed("transformer", "0.12.1").query("layers == 7")
    kept = blind_predictions.kept_blind(pd.concat([compiled, timed]))
    frozen = kept[kept.predicted_s > 0]
    assert len(frozen) == len(timed) < len(kept)
    assert frozen[["card", "jax", "layers"]].drop_duplicates().values.tolist() == [
        ["H200", "0.12.1", "7"]
    ]


def test_a_run_without_the_benchmark_is_shown_the_published_one_and_told_so(tmp_path):
    results = altered(tmp_path, lambda point: [point] if point["experiment"] == "tile" else [])
    assert "in a published run" in captions.source(standings.scan_benchmark(results))
    assert set(results.query("not borrowed").experiment) == {"tile"}
    assert "published" not in captions.source(standings.scan_benchmark(published()))


def test_only_a_machine_that_a_figure_uses_is_named():
    assert published().device.str.contains("Xeon").any()
    assert "Xeon" not in (ROOT / "docs/index.html").read_text() + (ROOT / "README.md").read_text()


def test_a_failed_control_is_flagged_and_a_look_up_wants_exactly_one_row():
    rows = select.leading(published().query("experiment == 'tile' and sweep == 'length'"))
    rows = rows.query("variant == 'fori_loop'")
    assert "A/A control failed" in show.told(select.one(rows.assign(steady=False), T=256))
    with pytest.raises(select.MissingError, match="6 rows"):
        select.one(rows)
    with pytest.raises(KeyError):
        select.one(rows, t=256)


def test_any_cells_output_reaches_the_page(tmp_path):
    new = nbformat.v4
    outputs = [new.new_output("stream", text="<b>printed</b>")] + [
        new.new_output("display_data", {kind: content})
        for kind, content in {
            "text/html": "<table>frame</table>",
            "image/png": "cG5n",
            "text/plain": "<repr>",
        }.items()
    ]
    for chapter in page.CHAPTERS:
        nbformat.write(
            new.new_notebook(cells=[new.new_code_cell("x", outputs=outputs)]),
            tmp_path / f"{chapter}.ipynb",
        )
    html = page.render(tmp_path, tmp_path).html
    for shown in ("&lt;b&gt;printed", "<table>frame", "base64,cG5n", "&lt;repr&gt;", "Figure 9."):
        assert shown in html
