"""The faults that can be planted in a source file: in its functions' bodies, and in its top-level constants."""

import ast
import hashlib
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from pathlib import Path

_OPERATORS: dict[type, type] = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult, ast.FloorDiv: ast.Mult},
    **{ast.Pow: ast.Mult, ast.BitAnd: ast.BitOr, ast.BitXor: ast.BitOr, ast.And: ast.Or, ast.Or: ast.And},
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq},
    **{ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.In: ast.NotIn, ast.NotIn: ast.In},
}
_OPPOSITES = {"min": "max", "max": "min", "any": "all", "all": "any", "floor": "ceil", "ceil": "floor"}
_WORDING = {"warn", "rank_zero_warn", "rank_zero_info", "__str__"}  # these change a message, and never a result


@dataclass(frozen=True)
class Fault:
    """One node of a file's tree, and what takes its place.

    Attributes:
        place: The function's qualified name, or the constant's.
        statement: The innermost one around the node. A test must run it to notice the fault.
        key: It stays the same while the function or constant does.
    """

    source: "Source"
    place: str
    statement: ast.stmt
    old: ast.stmt | ast.expr
    new: ast.stmt | ast.expr
    key: str

    @property
    def diff(self) -> str:
        """The line as it is, and as it would be."""
        old, lines = self.old, self.source.text.encode().splitlines()  # columns count bytes
        spanned = lines[old.lineno - 1 : old.end_lineno]
        new = "pass" if isinstance(self.new, ast.If) else ast.unparse(self.new)
        changed = spanned[0][: old.col_offset] + new.encode() + spanned[-1][old.end_col_offset :]
        return f"- {' '.join(b' '.join(spanned).decode().split())}\n+ {changed.decode().strip()}"


class Source:
    """A file as it was when it was read."""

    def __init__(self, path: Path) -> None:
        self.path, self.text = path, path.read_text(encoding="utf-8")
        self.tree = ast.parse(self.text)
        self.faults = [fault for place, top in _places(self.tree.body, "") for fault in self._faults(place, top)]

    def _faults(self, place: str, top: ast.FunctionDef | ast.Assign) -> Iterator[Fault]:
        text = f"{self.path.as_posix()} {place} {ast.dump(top)}"
        roots = top.body if isinstance(top, ast.FunctionDef) else [top]
        nodes = (pair for root in roots for pair in _walk(root, top))
        changes = ((statement, old, new) for old, statement in nodes for new in _replacements(old))
        for number, (statement, old, new) in enumerate(changes):
            key = hashlib.sha256(f"{text} {number} {ast.dump(new)}".encode()).hexdigest()[:20]
            yield Fault(self, place, statement, old, ast.copy_location(new, old), key)


def _places(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, ast.FunctionDef | ast.Assign]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _places(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef) and node.name not in _WORDING:
            yield prefix + node.name, node
        elif isinstance(node, ast.Assign) and not prefix and isinstance(node.targets[0], ast.Name):
            yield node.targets[0].id, node


def _walk(node: ast.AST, statement: ast.stmt) -> Iterator[tuple[ast.stmt | ast.expr, ast.stmt]]:
    statement = node if isinstance(node, ast.stmt) else statement
    if isinstance(node, ast.JoinedStr | ast.arg) or _called(getattr(node, "value", None)) in _WORDING:
        return
    if isinstance(node, ast.stmt | ast.expr):
        yield node, statement
    if not isinstance(node, ast.Raise):
        annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
        for child in ast.iter_child_nodes(node):
            if child not in annotations:
                yield from _walk(child, statement)


def _called(node: object) -> str | None:
    return getattr(node.func, "attr", getattr(node.func, "id", None)) if isinstance(node, ast.Call) else None


def _replacements(node: ast.stmt | ast.expr) -> Iterator[ast.stmt | ast.expr]:
    def changed(original: ast.AST, **fields: object) -> ast.expr:
        vars(result := copy(original)).update(fields)
        return result

    match node:
        case ast.Raise() | ast.AugAssign() | ast.Expr(ast.Call()) | ast.Assign([ast.Attribute() | ast.Subscript()]):
            yield ast.If(ast.Constant(False), [node], [])  # unlike `pass`, this keeps the function's closure as it is
        case ast.BinOp(op=op) | ast.BoolOp(op=op) if type(op) in _OPERATORS:
            yield changed(node, op=_OPERATORS[type(op)]())
        case ast.Compare(ops=ops):
            for number, op in enumerate(ops):
                yield changed(node, ops=[*ops[:number], _OPERATORS[type(op)](), *ops[number + 1 :]])
        case ast.UnaryOp(operand=operand):
            yield copy(operand)
        case ast.IfExp(body=body, orelse=other):
            yield from (copy(body), copy(other))
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value) | float(value)):
            yield ast.Constant(value * 2 if isinstance(value, float) and value else value + 1)
        case ast.Call(func=function) if name := _OPPOSITES.get(_called(node) or ""):
            field = "id" if isinstance(function, ast.Name) else "attr"
            yield changed(node, func=changed(function, **{field: name}))
