"""The `loopcost` command. Each subcommand imports what it needs, so `measure` needs no Jupyter."""

import inspect
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import Field, fields
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

import loopcost
from loopcost.measure import store
from loopcost.measure.progress import reporter
from loopcost.study import checking
from loopcost.study.parameters import Parameters
from loopcost.study.running import runner

app = typer.Typer(
    help="What loops cost in JAX: run the study, or read its results.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

QUICK_BUDGET_S = 360
"""When `run` stops measuring under the quick profile, once it has the four curves."""


Out = Annotated[Path | None, typer.Option(help="The folder to write to. By default, out.")]
Only = Annotated[
    list[str] | None, typer.Option(help="An experiment's name, or its FILE.py. May be repeated.")
]
Retry = Annotated[bool, typer.Option("--retry", help="Measure failed points again.")]
Afresh = Annotated[bool, typer.Option("--afresh", help="Set aside a run that cannot be resumed.")]


def _flag(field: Field[object]) -> inspect.Parameter:
    """A field of `Parameters` as an option. It is taken as text, which `Parameters` checks."""
    common = field.name in ("profile", "device")
    option = typer.Option(
        help=field.metadata["help"],
        rich_help_panel=None if common else "Your own experiment",
        show_default=common,
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default if common else None,
        annotation=Annotated[str | None, option],
    )


def _taking_parameters(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of `Parameters`, in place of its first argument."""
    flags = [_flag(field) for field in fields(Parameters)]

    def with_flags(**given: object) -> None:
        with _plain_errors():
            parameters = Parameters.given(**{flag.name: given.pop(flag.name) for flag in flags})
            command(parameters, **given)

    _, *own = inspect.signature(command).parameters.values()
    vars(with_flags)["__signature__"] = inspect.Signature([*own, *flags])
    with_flags.__name__, with_flags.__doc__ = command.__name__, command.__doc__
    return with_flags


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, SyntaxError, runner.NothingMeasuredError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1 if isinstance(error, runner.NothingMeasuredError) else 2) from None


def _folder(out: Path | None) -> Path:
    return (out or Path("out")).expanduser()


def _chosen(parameters: Parameters, only: list[str] | None) -> list[str]:
    """The experiments that were named. With none, `measure` takes them all."""
    return [*(["own_loop"] if parameters.loop else []), *(only or [])]


def _write_report(folders: list[Path], out: Path) -> None:
    from loopcost.study.report import build

    console.print(build.report(store.read_runs(*folders), out, console.print).resolve())


@app.command()
@_taking_parameters
def run(
    parameters: Parameters, out: Out = None, retry: Retry = False, afresh: Afresh = False
) -> None:
    """Measure, run the notebooks through papermill, and write OUT/index.html."""
    from loopcost.study.report import build

    folder, started = _folder(out), time.monotonic()
    build.require_ours(folder)
    visit = partial(
        runner.measure,
        folder,
        parameters,
        report=console.print,
        retry=retry,
        afresh=afresh or out is None,
    )
    budget_s = math.inf
    if parameters.profile == "quick":
        visit(headline=True)
        budget_s = QUICK_BUDGET_S - (time.monotonic() - started)
    if budget_s > 30:
        with suppress(runner.NoProgressError):
            visit(budget_s=budget_s)
    _write_report([folder], folder)


@app.command()
@_taking_parameters
def measure(
    parameters: Parameters,
    out: Out = None,
    only: Only = None,
    budget: Annotated[float, typer.Option(help="Stop within this many seconds.")] = math.inf,
    headline: Annotated[bool, typer.Option(help="Only the two threads' four curves.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the points.")] = False,
    card: Annotated[str | None, typer.Option(help="List them as for this card.")] = None,
    retry: Retry = False,
    afresh: Afresh = False,
) -> None:
    """Measure into OUT, most important points first. Run it again to resume."""
    if dry_run:
        for i, task in enumerate(
            runner.dry_run(parameters, _chosen(parameters, only), headline, card), 1
        ):
            priority = task.point.priority.name.lower().replace("_", " ")
            line = f"{i:3} {priority:13} {task}"
            if variants := task.point.params.get("variants"):
                line += f": {'; '.join(map(str, variants))}"
            console.print(line)
    elif card:
        raise ValueError("--card goes with --dry-run; a measurement uses the device at hand")
    else:
        runner.measure(
            _folder(out),
            parameters,
            _chosen(parameters, only),
            budget,
            headline,
            console.print,
            retry=retry,
            afresh=afresh or out is None,
            started=loopcost._STARTED,
        )


@app.command()
def report(
    runs: Annotated[
        list[Path] | None, typer.Argument(help="By default, the published runs.")
    ] = None,
    out: Out = None,
) -> None:
    """Write OUT/index.html from stored runs."""
    with _plain_errors():
        _write_report(runs or [], _folder(out))


class Format(StrEnum):
    TEXT, MARKDOWN, JSON = "text", "markdown", "json"


@app.command()
@_taking_parameters
def compare(
    parameters: Parameters,
    runs: Annotated[list[Path] | None, typer.Argument(help="BASE and NEW, if stored.")] = None,
    python: Annotated[list[str] | None, typer.Option(help="The old one, then the new.")] = None,
    only: Only = None,
    slower: Annotated[float, typer.Option(help="The per cent more time that fails.")] = 5,
    memory: Annotated[float, typer.Option(help="The per cent more memory that fails.")] = 1,
    pairs: Annotated[int, typer.Option(help="The pairs of processes to start with.")] = 3,
    other_answers: Annotated[
        bool, typer.Option("--accept-other-answers", help="Do not fail if an output changes.")
    ] = False,
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.TEXT,
) -> None:
    """Compare two Pythons, or two runs. Exits with 1 on a regression, or 2 on no verdict."""
    from loopcost.measure.comparison import Thresholds
    from loopcost.study.analysis import stored
    from loopcost.study.guard import live

    thresholds, chosen = Thresholds(slower, memory, other_answers), _chosen(parameters, only)
    match runs or [], python or []:
        case [base, new], [] if not chosen:
            found = stored.compare(*stored.read_sides(base, new), thresholds)
        case [], [old, newer] if chosen:
            sides = live.Environment.at(old), live.Environment.at(newer)
            guard = live.Guard(*sides, parameters, thresholds, pairs, reporter(True))
            found = guard.compare(chosen)
        case _:
            raise ValueError(
                "give two stored runs, or --python twice with --loop FILE.py:NAME or --only NAME"
            )
    if form == Format.TEXT:
        console.print(found)
    else:
        typer.echo(found.as_json() if form == Format.JSON else found.as_markdown())
    # Stored runs cannot be measured on, and one run a side is nearly always too noisy to tell.
    raise typer.Exit(1 if found.regressions else 2 if found.undecided and python else 0)


@app.command()
def copy(folder: Annotated[Path, typer.Argument()] = Path()) -> None:
    """Copy the notebooks, examples and benchmarks into a folder. No file is replaced."""
    with _plain_errors():
        for line in checking.copy(folder.expanduser()):
            console.print(line)


@app.command()
def check(
    notebooks: Annotated[list[Path], typer.Argument(help="Notebooks, or folders of them.")],
    jobs: Annotated[int, typer.Option(help="How many at once. It needs pytest-xdist.")] = 1,
) -> None:
    """Run notebooks again under nbval, and fail if a result differs. No speed is checked."""
    with _plain_errors():
        side_by_side = ["-n", str(jobs), "--dist", "loadscope"] if jobs > 1 else []
        raise typer.Exit(checking.check(notebooks, side_by_side))
