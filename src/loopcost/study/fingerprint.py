"""Digests of the source files that an experiment's results come from.

A fingerprint is two digests, one after the other.

The first is of every file that the experiment imports. While that is unchanged, so are our own
programs, and they need not be traced. It proves nothing of a reader's, which may read any data.

The second is of the code that tracing cannot see. If `explain` comes to count bytes another way, a
compiled point has the same programs and yet other results.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from loopcost.measure.store import Run
from loopcost.study import experiment_files, user_file

PACKAGE = Path(__file__).resolve().parents[1]
_UNTRACED = "study/experiments", "codegen", "_jax/pallas_calls.py", "tuning", "study/guard"
UNTRACED = [PACKAGE / part for part in _UNTRACED]
"""The code that makes a record otherwise than by a traced program, so that no digest sees it."""
READS_THE_FILE_OF = {"own_kernel": "kernel", "own_loop": "loop", "transformer": "variant"}
"""The experiments that take a reader's function, and the parameter that names it."""
DIGITS = 12
_FOLDERS_OF_INSTALLED_PACKAGES = "site-packages", "dist-packages"


@cache
def _tree(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes(), file.name)


def _module_file(home: Path, name: str) -> Path | None:
    path = home / name.strip(".").replace(".", "/")
    return next((f for f in (Path(f"{path}.py"), path / "__init__.py") if f.is_file()), None)


def _imported_by(node: ast.AST, file: Path, root: Path) -> Iterator[Path | None]:
    if isinstance(node, ast.Import):
        yield from (_module_file(root, alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        home, module = file.parents[node.level - 1] if node.level else root, node.module or ""
        for alias in node.names:
            yield _module_file(home, f"{module}.{alias.name}") or _module_file(home, module)


@cache
def imports(file: Path, root: Path) -> frozenset[Path]:
    """The files under `root` that a module imports."""
    found = (other for node in ast.walk(_tree(file)) for other in _imported_by(node, file, root))
    return frozenset(filter(None, found))


def _imported_from_beside(file: Path, start: Path) -> set[Path]:
    """What a file imports from the project that `start` is in, unless that is loopcost.

    Beside an installed package lie JAX and all the others, which are no part of its project.
    """
    root = user_file.import_root(start)
    package = root / start.relative_to(root).parts[0]
    project = package if root.name in _FOLDERS_OF_INSTALLED_PACKAGES else root
    if package == PACKAGE:
        return set()
    return {other for other in imports(file, root) if other.is_relative_to(project)}


def _closure(start: Path, folders: Sequence[Path]) -> set[Path]:
    """A file, and what it imports at any remove from beside it or from these folders of ours."""
    found, pending = {start}, [start]
    while pending:
        file = pending.pop()
        ours = {f for f in imports(file, PACKAGE.parent) if any(map(f.is_relative_to, folders))}
        more = (ours | _imported_from_beside(file, start)) - found
        found |= more
        pending += more
    return found


@cache
def _code(file: Path) -> str:
    """A file's code without its comments, its docstrings or its layout."""
    tree = ast.parse(file.read_bytes(), file.name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [line for line in node.body if not _is_a_docstring(line)]
    return ast.unparse(tree)


def _is_a_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def _text(file: Path) -> str:
    return file.read_text("utf-8", "replace")


def _digest(texts: Iterable[str]) -> str:
    """A digest of some texts.

    They are sorted, so that a copy in another folder has the same digest.
    """
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:DIGITS]


def readers_function(file: Path, own_files: Mapping[str, str]) -> str | None:
    """The "FILE.py:NAME" that this experiment of ours was given, if it takes one."""
    return own_files.get(READS_THE_FILE_OF.get(file.stem, ""))


def given_a_readers_function(run: Run) -> set[str]:
    """The experiments of a run that took one.

    They cannot be traced again, since a run does not hold the path to that file.
    """
    chosen = run.header["experiments"]
    return {name for name, taken in READS_THE_FILE_OF.items() if chosen.get(name, {}).get(taken)}


def of_file(file: Path, own_files: Mapping[str, str] | None = None) -> str:
    imported = _closure(file, [PACKAGE])
    if reference := readers_function(file, own_files or {}):
        imported |= _closure(user_file.locate(reference)[0], [])
    return _digest(map(_text, imported)) + _digest(map(_code, _closure(file, UNTRACED)))


def of_experiment(name: str) -> str | None:
    """The fingerprint of an experiment's code, or None if we have no experiment of that name."""
    file = experiment_files.ours().get(name)
    return of_file(file) if file else None


def same_untraced_code(stored: str | None, today: str) -> bool:
    return (stored or "")[DIGITS:] == today[DIGITS:]
