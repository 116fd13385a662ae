"""The imports that a piece of code needs, so that it runs when it is pasted."""

import ast
import symtable
from collections.abc import Iterator


def _defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [(alias.asname or alias.name).partition(".")[0] for alias in statement.names]
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _globals(scope: symtable.SymbolTable) -> set[str]:
    """The global names that a scope reads.

    A function's own variable may share its name with a module.
    """
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return names.union(*map(_globals, scope.get_children()))


def _lines(wanted: set[str], context: ast.Module, module: str | None) -> Iterator[str]:
    of_the_module = []
    for statement in context.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            pairs = zip(statement.names, _defined(statement), strict=True)
            statement.names = [alias for alias, name in pairs if name in wanted]
            yield from [ast.unparse(statement)] if statement.names else []
        else:
            of_the_module += [name for name in _defined(statement) if name in wanted]
    if module and of_the_module:
        yield f"from {module} import {', '.join(dict.fromkeys(of_the_module))}"


def added_to(code: str, context: str, module: str | None = None) -> str:
    """`code`, with the imports that it needs.

    `context` is the source that it was taken from, which may be that of a `module`.
    """
    used = _globals(symtable.symtable(code, "code", "exec"))
    own = {name for statement in ast.parse(code).body for name in _defined(statement)}
    lines = list(_lines(used - own, ast.parse(context), module))
    return "\n".join([*lines, "", code]) if lines else code
