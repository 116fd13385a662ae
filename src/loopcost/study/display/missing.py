"""When the runs lack a result that a notebook's cell needs, a notice replaces the rest of it."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager

from IPython import get_ipython

from loopcost.codegen.compiler import NoCompilerError
from loopcost.study.analysis.select import MissingError, NotMeasuredError
from loopcost.study.display import show

NOT_MEASURED = (
    "*From here on, what these runs did not measure is not shown. The `full` profile shows it all.*"
)


class Notices:
    """One notebook's notices. Each failure gets one, and all that was not measured shares one."""

    def __init__(self) -> None:
        self._has_said_not_measured = False

    @contextmanager
    def instead_of_errors(self) -> Iterator[None]:
        try:
            yield
        except NotMeasuredError:
            # An empty notice still tells the page to leave out the prose that rests on this cell.
            show.text("" if self._has_said_not_measured else NOT_MEASURED, missing=True)
            self._has_said_not_measured = True
        except (MissingError, NoCompilerError) as error:
            show.text(show.notice(error), missing=True)


class _WrappingEachCell(ast.NodeTransformer):
    """Wraps each cell, to turn a missing result into a notice.

    IPython can replace a traceback, but papermill would still stop there.
    """

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        if not cell.body:
            return cell
        wrapped = ast.parse("with _notices(): _value = None\n_value")
        block, last = wrapped.body[0], cell.body[-1]
        assert isinstance(block, ast.With)
        if isinstance(last, ast.Expr):  # A cell shows its last value.
            keep = ast.Assign([ast.Name("_value", ast.Store())], last.value)
            cell.body[-1] = ast.copy_location(keep, last)
        block.body += cell.body
        return ast.fix_missing_locations(wrapped)


def show_notices_in_every_cell() -> None:
    shell = get_ipython()
    if shell and "_notices" not in shell.user_ns:
        shell.user_ns["_notices"] = Notices().instead_of_errors
        shell.ast_transformers.append(_WrappingEachCell())
