"""Changes the code of functions that are imported already. Call this in a fork only: it uses up the file's tree."""

import ast
import builtins
import gc
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType

from tools.mutants.faults import Fault, Source


class Planter:
    """Knows every live function of the package, wherever a decorator or an import has put it."""

    def __init__(self, package: str) -> None:
        self.modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == package]
        self.functions: dict[str, list[FunctionType]] = defaultdict(list)
        for found in gc.get_objects():
            if type(found) is FunctionType:
                self.functions[found.__code__.co_filename].append(found)
        values = [value for module in self.modules for value in vars(module).values()]
        self.caches = [value for value in values if callable(value) and hasattr(value, "cache_clear")]

    def clear_caches(self) -> None:
        """A remembered result would hide the code that gave it."""
        for function in self.caches:
            function.cache_clear()

    def plant(self, fault: Fault) -> bool:
        """Put one fault in place. False if its file could then not be imported."""
        _rewrite(fault.source.tree, lambda node: [fault.new] if node is fault.old else [node])
        if fault.statement not in fault.source.tree.body:
            self._reload(fault.source)
            return True
        filename = str(fault.source.path.resolve())
        (home,) = {id(module): vars(module) for module in self.modules if module.__file__ == filename}.values()
        old = home[fault.place]
        tests = [module for name, module in sys.modules.items() if name.startswith("tests.")]
        users = [vars(module) for module in (*self.modules, *tests) if vars(module).get(fault.place) is old]
        code = compile(ast.fix_missing_locations(ast.Module([fault.statement], [])), filename, "exec")
        try:
            exec(code, home)
        except Exception:
            return False
        for names in users:
            names[fault.place] = home[fault.place]
        return True

    def watch(self, sources: Sequence[Source], marks: dict[ast.stmt, int]) -> mmap.mmap:
        """Make each of these statements set its byte when it runs. Unlike tracing, that is free for all other code."""
        builtins.__reached__ = reached = mmap.mmap(-1, len(marks))  # shared, so that forked ranks count too

        def marked(node: ast.AST) -> list[ast.AST]:
            if node not in marks:
                return [node]
            return [ast.parse(f"__reached__[{marks[node]}] = 1").body[0], node]

        for source in sources:
            _rewrite(source.tree, marked)
            self._reload(source)
        return reached

    def _reload(self, source: Source) -> None:
        filename = str(source.path.resolve())
        module = compile(ast.fix_missing_locations(source.tree), filename, "exec")
        codes = {(code.co_qualname, code.co_firstlineno): code for code in _codes(module)}
        for function in self.functions[filename]:
            if "<" not in function.__code__.co_qualname:
                function.__code__ = codes[function.__code__.co_qualname, function.__code__.co_firstlineno]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _rewrite(tree: ast.AST, replace: Callable[[ast.AST], list[ast.AST]]) -> None:
    for parent in list(ast.walk(tree)):
        for name, value in ast.iter_fields(parent):
            if isinstance(value, list):
                setattr(parent, name, [new for old in value for new in replace(old)])
            elif isinstance(value, ast.AST):
                setattr(parent, name, replace(value)[0])
