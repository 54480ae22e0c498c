"""Add to and take from comma-separated lists, keeping their layout."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import libcst as cst


def add_argument(call: cst.Call, code: str) -> cst.Call:
    parsed = cst.ensure_type(cst.parse_expression(f"f({code})"), cst.Call)
    arguments = list(call.args)
    if len(arguments) == 1 and isinstance(only := arguments[0].value, cst.GeneratorExp):
        wrapped = only.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        arguments = [arguments[0].with_changes(value=only if only.lpar else wrapped)]
    new, end = parsed.args[0], sum(not (a.keyword or a.star == "**") for a in arguments)
    if new.keyword or not 0 < end < len(arguments):
        return call.with_changes(args=_appended(arguments, new, "whitespace_after_arg"))
    last = arguments[end - 1]
    comma = cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
    arguments[end - 1 : end] = last.with_changes(comma=comma), new.with_changes(comma=last.comma)
    return call.with_changes(args=arguments)


def edit_keyword(call: cst.Call, old: str | None, new: str | None) -> cst.Call:
    """Rename a keyword argument, or drop it if there is no new name."""
    arguments = list(call.args)
    index = next(i for i, a in enumerate(arguments) if a.keyword and a.keyword.value == old)
    found = arguments.pop(index)
    if new:
        arguments.insert(index, found.with_changes(keyword=cst.Name(new)))
    elif index and "#" not in cst.Module([]).code_for_node(before := arguments[index - 1]):
        arguments[index - 1] = before.with_changes(
            comma=found.comma, whitespace_after_arg=found.whitespace_after_arg
        )
    return call.with_changes(args=arguments)


def add_parameter(function: cst.FunctionDef, code: str) -> cst.FunctionDef:
    parsed = cst.ensure_type(cst.parse_statement(f"def f({code}): pass"), cst.FunctionDef)
    [new], old = parsed.params.params or parsed.params.kwonly_params, function.params
    after_star = isinstance(old.star_arg, cst.Param | cst.ParamStar)
    if parsed.params.kwonly_params and not after_star:
        return function.with_changes(
            params=old.with_changes(star_arg=cst.ParamStar(), kwonly_params=[new])
        )
    field = "kwonly_params" if after_star else "params"
    if old.star_kwarg or not getattr(old, field):
        items = [*getattr(old, field), new]
    else:
        items = _appended(getattr(old, field), new, "whitespace_after_param")
    return function.with_changes(params=old.with_changes(**{field: items}))


def drop_names(statement: cst.Import | cst.ImportFrom, indexes: Collection[int]) -> cst.CSTNode:
    assert not isinstance(statement.names, cst.ImportStar)
    kept = [alias for index, alias in enumerate(statement.names) if index not in indexes]
    kept[-1] = kept[-1].with_changes(comma=statement.names[-1].comma)
    return statement.with_changes(names=kept)


def _appended(
    items: Sequence[cst.Arg | cst.Param], new: cst.Arg | cst.Param, trailing: str
) -> list[Any]:
    """The new item takes over what closed the list, and a line of its own if the others have."""
    if not items:
        return [new]
    last = items[-1]
    has_comma = isinstance(last.comma, cst.Comma)
    closing = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else None
    closing = closing or getattr(last, trailing)
    gaps = [item.comma.whitespace_after for item in items[:-1] if isinstance(item.comma, cst.Comma)]
    breaks = [gap for gap in gaps if isinstance(gap, cst.ParenthesizedWhitespace)]
    gap: cst.BaseParenthesizableWhitespace = cst.SimpleWhitespace(" ")
    ends_its_line = isinstance(closing, cst.ParenthesizedWhitespace)
    if breaks and (len(breaks) == len(gaps) or (ends_its_line and gaps[-1] is breaks[-1])):
        gap = breaks[-1].with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
        if isinstance(closing, cst.ParenthesizedWhitespace):  # A comment stays on its line.
            gap = gap.with_changes(first_line=closing.first_line)
            closing = closing.with_changes(first_line=cst.TrailingWhitespace())
    opened = last.with_changes(
        comma=cst.Comma(whitespace_after=gap), **{trailing: cst.SimpleWhitespace("")}
    )
    ending = {"comma": cst.Comma(whitespace_after=closing)} if has_comma else {trailing: closing}
    return [*items[:-1], opened, new.with_changes(**ending)]
