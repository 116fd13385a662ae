"""Which of a notebook's cells the page shows, and which of them it folds together."""

import re
from itertools import pairwise
from typing import NamedTuple

from nbformat import NotebookNode

from loopcost.study.display import imports

_HIDDEN = {"parameters", "injected-parameters", "setup"}
_SECTION_HEADING = re.compile(r"## .*")


class Part(NamedTuple):
    cells: list[NotebookNode]
    heading: str | None = None
    """For a section that is folded, the Markdown of the heading that opens it."""


def _tags(cell: NotebookNode) -> list[str]:
    return cell.metadata.setdefault("tags", [])


def _lacks_its_result(cell: NotebookNode) -> bool:
    return any(output.get("metadata", {}).get("missing") for output in cell.get("outputs", [])[:1])


def _notice(cell: NotebookNode) -> str:
    """Why a cell lacks its result. It is empty if an earlier cell has said so for all."""
    return str(cell.outputs[0].data["text/markdown"])


def _is_an_empty_fold(cell: NotebookNode) -> bool:
    return "fold" in _tags(cell) and _lacks_its_result(cell) and not _notice(cell)


def _drop_claims_without_evidence(cells: list[NotebookNode]) -> None:
    """Markdown makes a claim, and the cell after it shows why. If that cell has no result in these
    runs, only the heading is kept. A chapter's opening claims nothing of the runs."""
    for claim, evidence in pairwise(cells):
        is_prose = claim.cell_type == "markdown" and not claim.source.startswith("# ")
        if is_prose and _lacks_its_result(evidence) and "fold" not in _tags(evidence):
            kept = _SECTION_HEADING.findall(claim.source)
            if kept and not _notice(evidence):
                kept.append("*These runs did not measure this.*")
            claim.source = "\n\n".join(kept)


def _add_code_to_paste(cells: list[NotebookNode]) -> None:
    setup = next((cell.source for cell in cells if "setup" in _tags(cell)), "")
    for cell in (cell for cell in cells if "live" in _tags(cell)):
        code = cell.source.partition("\n")[2] if "fold" in _tags(cell) else cell.source
        cell.metadata.to_paste = imports.added_to(code, setup)


def of_chapter(cells: list[NotebookNode]) -> list[Part]:
    """A heading tagged `fold-section` folds all that follows it, up to the next heading."""
    _add_code_to_paste(cells)
    shown = [c for c in cells if not (_HIDDEN & set(_tags(c)) or _is_an_empty_fold(c))]
    _drop_claims_without_evidence(shown)
    parts = [Part([])]
    for cell in shown:
        if "fold-section" in _tags(cell):
            heading, _, cell.source = cell.source.partition("\n")
            parts.append(Part([], heading))
        elif cell.cell_type == "markdown" and _SECTION_HEADING.match(cell.source):
            parts.append(Part([]))
        parts[-1].cells.append(cell)
    return parts
