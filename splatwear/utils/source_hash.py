"""Hash the code that a function or class depends on, for use in cache keys.

The hash covers each top-level definition that is reachable by name, through imports and type annotations, within
Splatwear and within the package of the given object. Comments, docstrings and formatting do not affect it.
"""

import ast
import hashlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

_WHOLE_MODULE = "*"
# The key of the statements that bind no name, such as registrations. They count whenever their module does.
_SIDE_EFFECTS = ""


class _Symbol(NamedTuple):
    """A top-level name in a module, or `_WHOLE_MODULE` or `_SIDE_EFFECTS`."""

    module: str
    name: str


class _ParsedModule(NamedTuple):
    """The top-level statements that bind each name, and the symbols behind each imported name."""

    statements: dict[str, list[ast.stmt]]
    imports: dict[str, list[_Symbol]]  # `import a.b` and `import a.c` both bind `a`. Star imports are under `*`.


def hash_source_code(*definitions: Callable[..., Any]) -> str:
    """Return a digest that changes when the code of any of `definitions`, or code that it uses, changes.

    Args:
        definitions: Functions or classes. A method stands for its whole class.
    """
    pending = [_Symbol(definition.__module__, definition.__qualname__.partition(".")[0]) for definition in definitions]
    packages = {"splatwear", *(symbol.module.partition(".")[0] for symbol in pending)}
    digests: dict[_Symbol, str] = {}
    while pending:
        symbol = pending.pop()
        if symbol not in digests and symbol.module.partition(".")[0] in packages:
            digests[symbol], references = _analyze_symbol(symbol)
            pending += references
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:24]


@cache
def _analyze_symbol(symbol: _Symbol) -> tuple[str, list[_Symbol]]:
    """Return the digest of a symbol's own statements, and the symbols that they refer to."""
    module = _parse_module(symbol.module)
    if symbol.name == _WHOLE_MODULE:
        return "", [*(_Symbol(symbol.module, name) for name in module.statements), *chain(*module.imports.values())]
    star_imports = module.imports.get(_WHOLE_MODULE, [])
    if symbol.name not in module.statements:
        # A re-export, or else a submodule that was imported by `from package import module`.
        submodule = _Symbol(f"{symbol.module}.{symbol.name}", _WHOLE_MODULE)
        return "", module.imports.get(symbol.name, [submodule, *star_imports])
    statements = module.statements[symbol.name]
    references = [_Symbol(symbol.module, _SIDE_EFFECTS), *star_imports]
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Name) and node.id in module.statements:
            references.append(_Symbol(symbol.module, node.id))
        elif isinstance(node, ast.Name) and node.id in module.imports:
            references += module.imports[node.id]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            references += (imported for _, imported in _resolve_import(node, symbol.module))
    return hashlib.sha256("".join(map(ast.dump, statements)).encode()).hexdigest(), references


@cache
def _parse_module(name: str) -> _ParsedModule:
    """Parse the module `name` without its docstrings, and index its top-level statements and imports."""
    module = _ParsedModule(defaultdict(list, {_SIDE_EFFECTS: []}), {})
    tree = ast.parse(_read_source(name))
    used_names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node, False) is not None:
            del node.body[0]
        elif isinstance(node, ast.Name):
            used_names.add(node.id)
    for statement in tree.body:
        is_type_checking = isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.unparse(statement.test)
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            # A private definition that is never referenced exists for its decorator, as Numba's overloads do.
            is_registration = statement.name.startswith("_") and statement.name not in used_names
            module.statements[_SIDE_EFFECTS if is_registration else statement.name].append(statement)
        elif isinstance(statement, ast.Import | ast.ImportFrom) or is_type_checking:
            for node in ast.walk(statement):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    for bound_name, imported in _resolve_import(node, name):
                        module.imports.setdefault(bound_name, []).append(imported)
        else:
            nodes = ast.walk(statement)
            targets = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
            is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign | ast.TypeAlias) and targets
            for target in targets if is_assignment else (_SIDE_EFFECTS, *targets):
                module.statements[target].append(statement)
    return module


def _read_source(module_name: str) -> bytes:
    """Return a module's source, or empty bytes if it has no source file, as in a notebook."""
    path = getattr(sys.modules.get(module_name), "__file__", None)
    if module_name not in sys.modules:
        try:
            path = getattr(importlib.util.find_spec(module_name), "origin", None)
        except ImportError:
            return b""
    return Path(path).read_bytes() if path and path.endswith(".py") else b""


def _resolve_import(node: ast.Import | ast.ImportFrom, importer: str) -> Iterator[tuple[str, _Symbol]]:
    """Yield each name that `node` binds in the module `importer`, with the symbol behind it."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            yield alias.asname or alias.name.partition(".")[0], _Symbol(alias.name, _WHOLE_MODULE)
        else:
            package = getattr(sys.modules.get(importer), "__package__", None) or importer.rpartition(".")[0]
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield alias.asname or alias.name, _Symbol(source, alias.name)
