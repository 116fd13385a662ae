"""A digest of the files that an experiment's programs come from.

While it stays the same, so do the programs. When it changes they may have, and are traced again.
"""

import ast
import hashlib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from loopcost.study import user_file

PACKAGE = Path(__file__).parents[1]
TRACED = ("workloads", "loops", "study/experiments")
READS_THE_FILE_OF = {"own_kernel": "kernel", "own_loop": "loop", "transformer": "variant"}
"""The experiments that take a reader's function, and the parameter that names it."""


def imports(file: Path, root: Path) -> Iterator[Path]:
    """The files under `root` that a module imports."""
    for node in ast.walk(ast.parse(file.read_bytes(), file.name)):
        if isinstance(node, ast.Import):
            home, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            home, module = file.parents[node.level - 1] if node.level else root, node.module or ""
            names = [module, *(f"{module}.{alias.name}" for alias in node.names)]
        else:
            continue
        for name in names:
            path = home / name.strip(".").replace(".", "/")
            modules = Path(f"{path}.py"), path / "__init__.py"
            yield from (module for module in modules if name and module.is_file())


def _closure(start: Path, root: Path, folders: list[Path]) -> list[Path]:
    """A file, and those in `folders` that it imports at any remove."""
    found, pending = set(), [start]
    while pending:
        file = pending.pop()
        if file not in found and any(map(file.is_relative_to, folders)):
            found.add(file)
            pending += imports(file, root)
    return sorted(found)


@cache
def _files(name: str) -> list[Path]:
    own = (file for file in (PACKAGE / "study" / "experiments").glob("*.py") if file.stem == name)
    folders = [PACKAGE / folder for folder in TRACED]
    return [file for start in own for file in _closure(start, PACKAGE.parent, folders)]


def of_experiment(name: str, own_files: Mapping[str, str] | None = None) -> str | None:
    """None if there is no such experiment."""
    if not (files := list(_files(name))):
        return None
    if reference := (own_files or {}).get(READS_THE_FILE_OF.get(name, "")):
        path, _ = user_file.locate(reference)
        root = user_file.import_root(path)
        files += _closure(path, root, [root])
    lines = (line for file in files for line in file.read_bytes().splitlines())
    return hashlib.sha256(b"\n".join(lines)).hexdigest()[:12]
