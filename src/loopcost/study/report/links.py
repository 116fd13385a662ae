"""Where a link in a notebook leads once the notebooks are one page."""

import os
import re
from pathlib import Path

from loopcost import shipped

PROJECT_ADDRESS = ""
"""The project's repository on GitHub, with no slash at the end. It is empty until there is one."""

_TO_A_CHAPTER = re.compile(r"(?P<chapter>\w+)\.ipynb(#(?P<section>.+))?")


def project_seen_from(folder: Path) -> str | None:
    """What a page in this folder must put before a path such as docs/interface.md, to link it.

    None if the project has no address, and the page is not inside a checkout.
    """
    if PROJECT_ADDRESS:
        return f"{PROJECT_ADDRESS}/blob/HEAD/"
    root, folder = shipped.ROOT.resolve(), folder.resolve()
    if (root / "docs").is_dir() and folder.is_relative_to(root):
        return Path(os.path.relpath(root, folder)).as_posix() + "/"
    return None


def anchor(chapter: str, section: str | None = None) -> str:
    """A section has the anchor that Jupyter gives it, after its chapter's name."""
    return f"{chapter}-{section.replace(' ', '-')}" if section else chapter


def on_the_page(link: str, project: str | None) -> str | None:
    """None for a link to a file of the project that the page cannot reach."""
    if found := _TO_A_CHAPTER.fullmatch(link):
        return "#" + anchor(found["chapter"], found["section"])
    if link.startswith("../"):
        return project and project + link.removeprefix("../")
    return link
