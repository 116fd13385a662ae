"""Where an experiment's file is: in the study, among the benchmarks, or with a reader.

A stored point names its experiment by the file's stem.
"""

from collections.abc import Iterable
from pathlib import Path

from loopcost import shipped
from loopcost.study.parameters import one_of

STUDY = Path(__file__).resolve().parent / "experiments"
BENCHMARKS = shipped.BENCHMARKS.resolve()


def in_folder(folder: Path) -> dict[str, Path]:
    """The experiments in one of our two folders, by name. Files that start with "_" are helpers."""
    return {file.stem: file for file in sorted(folder.glob("[!_]*.py"))}


def is_ours(file: Path) -> bool:
    return file.parent in (STUDY, BENCHMARKS)


def of_the_reader(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if not is_ours(file)]


def locate(choice: str | Path) -> Path:
    """The file for what `--only` was given: a name of the study's, or a path to any experiment."""
    text, study = str(choice).strip(), in_folder(STUDY)
    if not text.endswith(".py"):
        if text.lower() in in_folder(BENCHMARKS):
            raise ValueError(
                f"{text} is a benchmark, so give its file: --only benchmarks/{text.lower()}.py. "
                "Without a checkout, `loopcost copy` writes that folder"
            )
        return study[one_of("an experiment that is no FILE.py", text, study)]
    file = Path(text).expanduser().resolve()
    if not file.is_file():
        raise ValueError(f"there is no file {file}")
    if study.get(file.stem, file) != file:
        raise ValueError(f"the study has an experiment named {file.stem}, so rename {file.name}")
    return file


def chosen(only: Iterable[str | Path] = ()) -> dict[str, Path]:
    """The files of the experiments that were asked for, by name. By default, the whole study."""
    found: dict[str, Path] = {}
    for file in map(locate, only):
        if found.setdefault(file.stem, file) != file:
            raise ValueError(f"two experiments are named {file.name}, so rename one")
    return found or in_folder(STUDY)
