"""A function from a reader's file. This module leaves it to that file to import JAX first."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import cast

Function = Callable[..., object]
Step = Callable[[Function], Function]


def locate(reference: object) -> tuple[Path, str]:
    """The file and the name in "FILE.py:NAME"."""
    file, _, name = str(reference).strip().rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise ValueError(f"a function must be named like my_file.py:build, not {reference!r}")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path, name


@contextmanager
def _no_exit(path: Path) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise ValueError(
            f"{path.name} called sys.exit({error.code!r}); put what only a script should do under "
            "`if __name__ == '__main__':`"
        ) from None


def import_root(path: Path) -> Path:
    """The folder from which Python would import a file: that above its package, if it has one."""
    return next(folder for folder in path.parents if not (folder / "__init__.py").exists())


def _forget_bytecode(path: Path) -> None:
    """Python trusts its cache of a file whose size and second of change are the same.

    So when a script turns `n = 2` into `n = 4` and measures again at once, 2 would be measured.
    """
    with suppress(OSError):  # There is none, or the folder cannot be written to.
        Path(importlib.util.cache_from_source(str(path))).unlink()


@cache
def _module(path: Path) -> ModuleType:
    _forget_bytecode(path)
    root = import_root(path)
    sys.path.insert(0, str(root))
    if root != path.parent:
        parts = path.relative_to(root).with_suffix("").parts
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    taken = path.stem in sys.modules or not path.stem.isidentifier()
    spec = importlib.util.spec_from_file_location("user_file" if taken else path.stem, path)
    assert spec and spec.loader
    loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


class Reference:
    """A "FILE.py:NAME", which is stored without the folders of this machine."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        path, name = locate(self.text)
        return f"{path.name}:{name}"


def importing(references: Iterable[str], experiments: Iterable[Path] = ()) -> str:
    """A statement for a worker to run before it imports JAX."""
    return (
        f"import {__name__} as files; [*map(files.function, {list(references)!r})]; "
        f"[*map(files.module, {list(map(str, experiments))!r})]"
    )


def module(path: Path | str) -> ModuleType:
    with _no_exit(Path(path)):
        return _module(Path(path))


def function(reference: object) -> Function:
    path, name = locate(reference)
    found = getattr(module(path), name, None)
    if not callable(found):
        raise ValueError(f"{path.name} defines no function {name}")
    return cast(Function, found)


def load(reference: object) -> Callable[..., tuple[Function, tuple[object, ...]]]:
    """The function named, which must return a function and a tuple of its arguments."""
    (path, name), build = locate(reference), function(reference)

    def checked(*given: object) -> tuple[Function, tuple[object, ...]]:
        with _no_exit(path):
            match build(*given):
                case (built, tuple() | list() as args) if callable(built):
                    return built, tuple(args)
        raise ValueError(f"{name} must return (function, args), where args is a tuple")

    return checked


def load_loop(reference: object) -> Callable[[], tuple[Function, tuple[object, ...], Step]]:
    """The function named, which must return a loss and arguments, and may add a `step`."""
    (path, name), build = locate(reference), function(reference)

    def checked() -> tuple[Function, tuple[object, ...], Step]:
        import jax

        with _no_exit(path):
            match build():
                case (loss, tuple() | list() as args) if callable(loss):
                    return loss, tuple(args), jax.value_and_grad
                case (loss, tuple() | list() as args, step) if callable(loss) and callable(step):
                    return loss, tuple(args), step
        raise ValueError(f"{name} must return (loss, args) or (loss, args, step); args is a tuple")

    return checked
