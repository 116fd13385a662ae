"""Where a link in a notebook leads once the notebooks are one page."""

import os
import re
from pathlib import Path

from loopcost import shipped

PROJECT_ADDRESS = ""
"""The project's repository on GitHub, with no slash at the end. It is empty until there is one."""

_TO_A_CHAPTER = re.compile(r"(?P<chapter>\w+)\.ipynb(#(?P<section>.+))?")


def anchor(chapter: str, section: str | None = None) -> str:
    """A section has the anchor that Jupyter gives it, after its chapter's name."""
    return f"{chapter}-{section.replace(' ', '-')}" if section else chapter


def _to_a_file(path: str, folder: Path) -> str | None:
    """The shortest way, so that docs/ can be served by itself and still reach the manual."""
    if PROJECT_ADDRESS:
        return f"{PROJECT_ADDRESS}/blob/HEAD/{path}"
    root, folder = shipped.ROOT.resolve(), folder.resolve()
    is_in_a_checkout = (root / "docs").is_dir() and folder.is_relative_to(root)
    return Path(os.path.relpath(root / path, folder)).as_posix() if is_in_a_checkout else None


def on_the_page(link: str, folder: Path) -> str | None:
    """The link from a page in this folder. None for a file of the project that it cannot reach."""
    if found := _TO_A_CHAPTER.fullmatch(link):
        return "#" + anchor(found["chapter"], found["section"])
    return _to_a_file(link.removeprefix("../"), folder) if link.startswith("../") else link
