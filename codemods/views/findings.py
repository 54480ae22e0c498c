"""Turn the results of the analysis into the findings of the VIEW rules."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.findings import Finding, Message, join
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.syntax import arguments, is_constant
from codemods.views.analysis import Analysis
from codemods.views.data import Origin, Write
from codemods.views.fixes.choice import Remedies, main_cut, shortened

_TO_LEAF = (
    "is a parameter or a view of one, and is written in place with gradients on; "
    "write under `torch.no_grad()`, or to a `.clone()` if the parameter is not meant to change"
)


def find(module: Module, program: Program, code: str) -> list[Finding]:
    """The findings of one rule. All rules share one analysis of the file."""
    return [finding for finding in program.cached(_findings, module) if finding.code == code]


def _findings(program: Program, module: Module) -> list[Finding]:
    analysis = Analysis(program, module)
    remedies, found = Remedies(analysis), []
    for node in analysis.faults:
        remedy = remedies.of(node)
        code, problem = _problem(program, node, analysis.writes[node])
        found.append(module.finding(node, code, join(problem, "; ", remedy.advice), remedy.fix))
    return [*found, *_parameter_findings(analysis)]


def _problem(program: Program, node: ast.expr, writes: list[Write]) -> tuple[str, Message]:
    name, cut = f"`{shortened(ast.unparse(node))}`", main_cut(writes)
    operation = f"the {cut.operation}" if cut.origin is not Origin.FUNCTION else cut.operation
    source = f"{operation} on ", program.module(cut.node).place(cut.node)
    how = "written in place" if writes[0].steps else "written in place by the callee"
    if not any(write.refused for write in writes):
        uses = (use for write in writes for use in write.invalidated.values() if use)
        places = [program.module(use).place(use) for use in uses]
        use = ("used on ", min(places)) if places else "needed for `backward`"
        return "VIEW002", join(
            f"{name} is {how}, but a view of it from ", source, " is still ", use
        )
    if cut.origin is Origin.NO_GRAD:
        return "VIEW004", join(f"{name} is an untracked view from ", source, f" and is {how}")
    if cut.origin is Origin.FUNCTION:
        return "VIEW003", join(f"{name} is a view returned by ", source, f" and is {how}")
    return "VIEW001", join(f"{name} is a piece from ", source, f" and is {how}")


def _parameter_findings(analysis: Analysis) -> Iterator[Finding]:
    module = analysis.module
    if _freezes_parameters(module):
        return
    for node, writes in analysis.writes.items():
        is_new = any(write.to_leaf for write in writes) and node not in analysis.faults
        if is_new and analysis.is_reported(node):
            yield module.finding(node, "VIEW005", f"`{shortened(ast.unparse(node))}` {_TO_LEAF}")
    for node, (cut, use) in analysis.stale.items():
        if use and analysis.is_reported(node) and analysis.is_reported(use):
            message = (
                f"this {cut.operation} of a parameter runs once, but a piece is used on ",
                module.place(use),
                " after the optimizer's step; take the pieces in each forward pass",
            )
            yield module.finding(node, "VIEW006", message)


def _freezes_parameters(module: Module) -> bool:
    """Whether the file may turn ``requires_grad`` off, so that no parameter is sure to have it."""
    for use in (*module.named("requires_grad"), *module.named("requires_grad_")):
        match module.parent(use):
            case ast.Assign([ast.Attribute() as target], flag) if target is use:
                flags = [flag]
            case ast.Call(func) as call if func is use:
                flags = arguments(call)
            case _:
                continue
        if not all(is_constant(flag, True) for flag in flags):
            return True
    return False
