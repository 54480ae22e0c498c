"""Whether a setup runs at O1, and the line that refuses any other level.

Native code is O1, or O0 with mixed precision off. O2 and O3 belong to the shim, which has real
master weights, unless the user has chosen O1 with ``--opt-level``.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from codemods.edits import Append, Code, Insert, Replace
from codemods.migration.home import home_of, launch_files
from codemods.migration.native.spelling import Spelling
from codemods.migration.obstacle import Obstacle
from codemods.program import binding, writes
from codemods.program.calls import Calls
from codemods.program.conditions import guards
from codemods.program.constants import declared_options, possible_values
from codemods.program.program import Program, closure
from codemods.program.scopes import Function
from codemods.program.syntax import argument, is_constant, is_store, items, last_name, parts, same

NATIVE, CAST_WEIGHTS = ("O0", "O1"), ("O2", "O3")
_REMEDY = "run amp-migrate with --opt-level O1, which keeps the weights in float32"
#: A level as a value, and not as a compiler's flag, on a line that speaks of mixed precision.
_PASSED = r"(?i:{}|(?<![a-z])amp|apex|fp16|level|precision).*(?<![-\w/.])O[23](?![\w/-])"


def read_level(level: ast.expr | None, call: ast.Call, spelling: Spelling) -> ast.expr | None:
    """The level if it may be O0, and else None. Makes the edits that keep it to O0 and O1."""
    if level is None:
        return None
    patch, program = spelling.patch, spelling.patch.program
    written = _spelled_out(level, program)
    is_open, written = written is None, written or _defaults(level, program)
    others = [node for node in written if node.value in CAST_WEIGHTS]
    passed = list(_passed_by_scripts(level, program)) if is_open else []
    if spelling.options.opt_level is None:
        for node in others[:1]:
            raise Obstacle(node, f"at {node.value!s} the weights are float16", _REMEDY)
        for place in passed[:1]:
            raise Obstacle(level, f"{place} asks for float16 weights", _REMEDY)
        if not (written or _is_switch(level, program)):
            raise Obstacle(level, "this level is only known at run time, and may be O2", _REMEDY)
    for node in others:
        patch.note(node, f"{node.value!s} is now O1, as --opt-level asked")
        if is_open or not program.contains(call, node):
            patch.add(Replace(node, program.module(node).text(node).replace(str(node.value), "O1")))
            patch.explain(node, "sets the level to O1")
    if passed:
        patch.note(level, f"O2 and O3 are now refused; write O1 in {', '.join(passed[:3])}")
    if is_open:
        _refuse_others(level, call, spelling)
    return level if is_open or any(node.value == "O0" for node in written) else None


def _spelled_out(level: ast.expr, program: Program) -> list[ast.Constant] | None:
    """Its values, if no caller, option or other file can bring another."""
    calls = program.cached(Calls)
    ends = possible_values(program, level)
    found = [end for end in ends if isinstance(end, ast.Constant)]
    ways: list[ast.AST] = closure([level], lambda node: calls.one_back(node) or ())
    is_closed = not any(isinstance(node, ast.arg | ast.Attribute) for node in ways)
    return list(dict.fromkeys(found)) if is_closed and len(found) == len(ends) else None


def _defaults(level: ast.expr, program: Program) -> list[ast.Constant]:
    """The levels that the code gives to any of the names by which this one is handed along."""

    def sources(node: ast.expr) -> Iterator[ast.expr]:
        if isinstance(node, ast.IfExp | ast.BoolOp):
            yield from node.values if isinstance(node, ast.BoolOp) else (node.body, node.orelse)
        elif isinstance(node, ast.Call) and last_name(node) in ("field", "get", "getattr"):
            yield from filter(None, [*node.args[1:], argument(node, "default")])
        if label := _label(node):
            yield from program.cached(_given_to, label)
            ends = program.cached(Calls).sources(node)
            yield from (end for end in ends if isinstance(end, ast.expr))

    found = (node for node in closure([level], sources) if isinstance(node, ast.Constant))
    return [node for node in found if node.value in (*NATIVE, *CAST_WEIGHTS)]


def _label(node: ast.expr) -> str:
    """``level`` for ``args.level``, ``config["level"]`` and ``config.get("level")``."""
    match node:
        case ast.Subscript(slice=ast.Constant(str(key))):
            return key
        case ast.Call(ast.Attribute(attr="get"), [ast.Constant(str(key)), *_]):
            return key
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(key)), *_]):
            return key
    return last_name(node) if isinstance(node, ast.Name | ast.Attribute) else ""


def _given_to(program: Program, name: str) -> list[ast.expr]:
    found = [argument(call, "default") for call in declared_options(program, name)]
    for module in program.mentioning(name):
        targets = (*module.named(name), *module.nodes(ast.Subscript))
        found += (program.assigned(t) for t in targets if is_store(t) and _label(t) == name)
        found += (keyword.value for keyword in module.nodes(ast.keyword) if keyword.arg == name)
        for table in module.nodes(ast.Dict):
            found += (
                v for k, v in zip(table.keys, table.values, strict=True) if is_constant(k, name)
            )
        for parameter in (p for p in module.nodes(ast.arg) if p.arg == name):
            if isinstance(function := module.scope(parameter).node, Function):
                found.append(binding.defaults(function).get(parameter))
    return list(filter(None, found))


def _is_switch(level: ast.expr, program: Program) -> bool:
    """Like ``--fp16 O1``, where mixed precision is off by default."""
    return any(holds and same(test, level) for test, holds in guards(program, level))


def _passed_by_scripts(level: ast.expr, program: Program) -> Iterator[str]:
    """The lines of shell scripts and config files that give O2 or O3."""
    names = (re.escape(name).replace("_", ".") for name in map(_label, parts(level)) if name)
    pattern = re.compile(_PASSED.format(next(names, "level")))
    home = home_of(program.module(level).path, program.project)
    for path, text in program.cached(_launch_texts, home):
        for number, line in enumerate(text.splitlines(), start=1):
            if pattern.search(line.partition("#")[0]):
                yield f"line {number} of {path.relative_to(home).as_posix()}"


def _launch_texts(program: Program, home: Path) -> list[tuple[Path, str]]:
    return [(path, text) for path, text in launch_files(home) if "O2" in text or "O3" in text]


def _refuse_others(level: ast.expr, call: ast.Call, spelling: Spelling) -> None:
    patch, program = spelling.patch, spelling.patch.program
    if option := _only_option(level, program):
        choices = spelling.quoted('["O0", "O1"]', option)
        old = argument(option, "choices")
        if old is None or any(is_constant(node, *CAST_WEIGHTS) for node in parts(old)):
            patch.add(Replace(old, choices) if old else Append(option, f"choices={choices}"))
            patch.explain(option, "refuses O2 and O3")
    else:
        code = 'assert {0} in ("O0", "O1"), "torch.amp runs at O1, or at O0 for float32"'
        patch.add(Insert(program.statement(call), Code(spelling.quoted(code, call), (level,))))


def _only_option(level: ast.expr, program: Program) -> ast.Call | None:
    """The ``add_argument`` that the level comes from, if nothing else can set it."""
    calls = program.cached(Calls)
    match calls.sources(level):
        case [ast.Attribute(owner, name)] if not _is_switch(level, program):
            made = calls.origins.of(owner)
            is_set = any(map(is_store, program.attributes(name))) or any(
                not set(made).isdisjoint(calls.origins.of(write.owner))
                for write in program.cached(writes.by_string)
            )
            options = declared_options(program, name)
            if len(options) == 1 and not is_set and not program.attributes("set_defaults"):
                old = argument(options[0], "choices")
                is_listed = old is None or all(
                    is_constant(n, *NATIVE, *CAST_WEIGHTS) for n in items(old)
                )
                is_parsed = any(isinstance(o, ast.Call) and "parse_" in last_name(o) for o in made)
                return options[0] if is_listed and is_parsed else None
    return None
