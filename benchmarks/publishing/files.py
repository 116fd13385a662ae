"""Rebuild every published file from results/."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import nbformat
import pandas as pd

from loopcost import shipped
from loopcost.measure import store
from loopcost.measure.files import write_whole
from loopcost.study.analysis import evidence
from loopcost.study.report import build, page
from publishing import benchmarks_page, blind_predictions, fitting

_QUOTED = re.compile(r"(?<=<!-- )(\S+) -->\n.*?(?=<!-- /\1 -->)", re.DOTALL)


def _quoting_the_summary(manual: str, notebooks: Path) -> str:
    """A page of the manual, with the summary's cells that have a tag between `<!-- TAG -->` and
    `<!-- /TAG -->`."""
    cells = nbformat.read(notebooks / "summary.ipynb", 4).cells

    def quote(match: re.Match[str]) -> str:
        parts = []
        for cell in (cell for cell in cells if match[1] in cell.metadata.get("tags", [])):
            if cell.cell_type == "markdown":
                parts.append(re.sub(r"(?m)^## ", "### ", cell.source))
            outputs = (output.get("data", {}) for output in cell.get("outputs", []))
            parts += [data["text/markdown"] for data in outputs if "text/markdown" in data]
        text = re.sub(r"\]\((\w+\.ipynb)", r"](notebooks/\1", "\n\n".join(parts))
        return f"{match[1]} -->\n{text}\n"

    return _QUOTED.sub(quote, manual)


def derived_files(root: Path) -> dict[Path, bytes]:
    """What the report, its figures, the benchmarks, the recipes and the README should hold."""
    rendered, results = page.render(root / "notebooks", root / "docs"), evidence.load()
    texts = {
        path: _quoting_the_summary(path.read_text("utf-8"), root / "notebooks")
        for path in (root / "README.md", root / "docs" / "recipes.md")
    }
    texts[root / "docs" / "index.html"] = rendered.html
    texts[root / "docs" / "benchmarks.md"] = benchmarks_page.page(results)
    files = {path: text.encode() for path, text in texts.items()}
    return files | {root / "figures" / name: png for name, png in rendered.figures.items()}


def _as_json(content: object) -> bytes:
    """JSON with three significant digits, which is more than a fit or a timing has."""
    rounded = json.loads(json.dumps(content), parse_float=lambda text: float(f"{float(text):.3g}"))
    return json.dumps(rounded, indent=2).encode() + b"\n"


def _as_csv(rows: pd.DataFrame) -> bytes:
    return str(rows.to_csv(index=False, float_format="%.4g", lineterminator="\n")).encode()


def _write_what_the_models_use() -> None:
    runs = store.read_runs(*shipped.published_runs())
    counted = fitting.with_counts(runs)
    left_out = fitting.left_out(counted)
    write_whole(
        {
            shipped.CONSTANTS: _as_json(fitting.by_card(runs)),
            shipped.MODEL: _as_json(fitting.model(counted, left_out)),
            shipped.LEFT_OUT: _as_csv(left_out),
        }
    )
    # Only now may results be loaded, for that prices their kernels with these constants.
    write_whole({shipped.PREDICTIONS: _as_csv(blind_predictions.kept_blind(evidence.load()))})


def _without_traces_of_the_run(notebook: Path) -> str:
    """A notebook's text without the paths and times that papermill notes, which change with each
    rebuild."""
    content = json.loads(notebook.read_bytes())
    content["metadata"] = {
        "kernelspec": content["metadata"]["kernelspec"],
        "language_info": {"name": "python"},
    }
    for cell in content["cells"]:
        cell["metadata"] = {"tags": tags} if (tags := cell["metadata"].get("tags")) else {}
    return json.dumps(content, indent=1, sort_keys=True, ensure_ascii=False) + "\n"


def require_true_prose(notebooks: Path) -> None:
    """Refuse to publish a claim that the run contradicts. A reader's own run only gets a notice."""
    denials = [
        f"{path.name}: {output.data['text/markdown']}"
        for path in sorted(notebooks.glob("*.ipynb"))
        for cell in nbformat.read(path, 4).cells
        for output in cell.get("outputs", [])
        if output.get("metadata", {}).get("contradicts")
    ]
    if denials:
        raise ValueError(
            "\n".join(["the results contradict the prose, so rewrite that:", *denials])
        )


def publish() -> None:
    _write_what_the_models_use()
    with tempfile.TemporaryDirectory() as name:
        for chapter in [*page.CHAPTERS, "your_loop"]:
            # A chapter times a race, so it runs alone.
            file = f"{chapter}.ipynb"
            build.papermill(shutil.copyfile(shipped.NOTEBOOKS / file, Path(name) / file), {})
            print(f"executed {file}")
        require_true_prose(Path(name))
        write_whole(
            {
                shipped.NOTEBOOKS / notebook.name: _without_traces_of_the_run(notebook).encode()
                for notebook in Path(name).glob("*.ipynb")
            }
        )
    files = derived_files(shipped.ROOT)
    write_whole(files)
    for stale in set((shipped.ROOT / "figures").iterdir()) - files.keys():
        stale.unlink()
