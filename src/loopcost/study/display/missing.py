"""The one place where a result that the runs lack becomes a notice, in place of what needed it."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager

from IPython import get_ipython

from loopcost.codegen.compiler import NoCompilerError
from loopcost.study.analysis.select import MissingError, NotMeasuredError
from loopcost.study.display import show


class Notices:
    """One notebook's notices.

    Each failure is told where it matters, and what was not measured only once.
    """

    def __init__(self, has_own_kernel: bool = False) -> None:
        self._has_told, self._instead = False, ", without `kernel`," if has_own_kernel else ""

    @contextmanager
    def told(self) -> Iterator[None]:
        try:
            yield
        except NotMeasuredError:
            if not self._has_told:
                show.text(
                    "*From here on, what these runs did not measure is not shown. The `full` "
                    f"profile{self._instead} shows it all.*"
                )
            self._has_told = True
        except (MissingError, NoCompilerError) as error:
            show.text(show.notice(error))


class _UnderTold(ast.NodeTransformer):
    """Wraps each cell, to turn a missing result into a notice.

    IPython can replace a traceback, but papermill would still stop there.
    """

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        if not cell.body:
            return cell
        wrapped = ast.parse("with _told(): _value = None\n_value")
        block, last = wrapped.body[0], cell.body[-1]
        assert isinstance(block, ast.With)
        if isinstance(last, ast.Expr):  # A cell shows its last value.
            keep = ast.Assign([ast.Name("_value", ast.Store())], last.value)
            cell.body[-1] = ast.copy_location(keep, last)
        block.body += cell.body
        return ast.fix_missing_locations(wrapped)


def tell_in_every_cell(has_own_kernel: bool) -> None:
    shell = get_ipython()
    if shell and "_told" not in shell.user_ns:
        shell.user_ns["_told"] = Notices(has_own_kernel).told
        shell.ast_transformers.append(_UnderTold())
