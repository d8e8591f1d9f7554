"""Every small change to a file: mutmut's operators, and deletions.

mutmut's own driver leaves out decorated functions, which here are the ones that matter most.
"""

import difflib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import attrs
import libcst as cst
import libcst.matchers as m
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

# Any test that notices a string being wrapped in "XX" would notice these too.
REDUNDANT = {"string.lower", "string.upper"}

# Imports, docstrings, and what is there for the type checker. `__all__` has a test of its own.
NOT_BEHAVIOUR = (
    m.Import()
    | m.ImportFrom()
    | m.Expr(m.SimpleString())
    | m.Annotation()
    | m.Assert()
    | m.If(m.Name("TYPE_CHECKING"))
    | m.Assign(value=m.Call(m.Name("TypeVar") | m.Name("TypeVarTuple")))
    | m.Assign([m.AssignTarget(m.Name("__all__"))])
    | m.Assign([m.AssignTarget(m.Name(m.MatchRegex(r"([A-Z][a-z]+)+$")))])
)


@attrs.frozen
class Mutant:
    name: str
    """Where it is and what it changes. It has no line number, so other edits leave it alone."""
    path: Path
    source: str
    lines: range
    function: str | None
    """The function whose body alone differs, if there is one."""


def mutants_of(path: Path) -> Iterator[Mutant]:
    source = path.read_text(encoding="utf-8")
    wrapper = MetadataWrapper(cst.parse_module(source))
    places, lines = wrapper.resolve(PositionProvider), source.splitlines(keepends=True)
    names, sources = Counter(), {source}

    def offset(place):
        return sum(map(len, lines[: place.line - 1])) + place.column

    def visit(node, scope, function, statement):
        if m.matches(node, NOT_BEHAVIOUR):
            return
        if isinstance(node, cst.BaseSmallStatement | cst.BaseCompoundStatement):
            statement = places[node]
        for old, new in changes(node, in_function=function is not None):
            text = new if isinstance(new, str) else wrapper.module.code_for_node(new)
            mutated = source[: offset(places[old].start)] + text + source[offset(places[old].end) :]
            if mutated not in sources and compiles(mutated):
                sources.add(mutated)
                name = f"{'.'.join([path.stem, *scope])}: {difference(source, mutated)}"
                names[name] += 1
                name += f" ({names[name]})" if names[name] > 1 else ""
                span = range(statement.start.line, statement.end.line + 1)
                yield Mutant(name, path, mutated, span, function)
        if isinstance(node, cst.ClassDef | cst.FunctionDef) and function is None:
            scope = [*scope, node.name.value]
        if not isinstance(node, cst.Decorator):
            for child in node.children:
                is_body = isinstance(node, cst.FunctionDef) and child is node.body
                yield from visit(child, scope, ".".join(scope) if is_body else function, statement)

    return visit(wrapper.module, [], None, None)


def changes(node, in_function):
    """Each node to replace, with the node or the text to put there."""
    for kind, name, operator in mutation_operators:
        if isinstance(node, kind) and name not in REDUNDANT:
            yield from ((node, new) for new in operator(node) if not false_to_none(node, new))
    if isinstance(node, cst.BaseSmallStatement) and in_function:
        yield node, "pass"
    if isinstance(node, cst.Decorator):
        yield node, ""
    if isinstance(node, cst.If):
        yield from ((node.test, "True"), (node.test, "False"))
    if isinstance(node, cst.BooleanOperation):
        yield from ((node, node.left), (node, node.right))


def false_to_none(old, new):
    """That changes no truth value. False to True is tried."""
    if isinstance(old, cst.Call) and len(old.args) == len(new.args):
        return any(false_to_none(*args) for args in zip(old.args, new.args, strict=True))
    before, after = getattr(old, "value", None), getattr(new, "value", None)
    return m.matches(before, m.Name("False")) and m.matches(after, m.Name("None"))


def compiles(source):
    try:
        compile(source, "", "exec")
    except SyntaxError:
        return False
    return True


def difference(before, after):
    def code(source):
        return [line.partition("  # ")[0].strip() for line in source.splitlines()]

    diff = list(difflib.unified_diff(code(before), code(after), n=0))[2:]
    old, new = (" ".join(line[1:] for line in diff if line[0] == sign) for sign in "-+")
    return f"{old} => {new or 'nothing'}"
