"""Small rules with plain fixes, so that these tests depend on no real rule."""

import ast
from functools import partial

from codemods.edits import Insert, Replace, Wrap
from codemods.findings import Fix
from codemods.rules import Rule, all_rules


def calls(module, name):
    return [call for call in module.nodes(ast.Call) if getattr(call.func, "id", None) == name]


def rename(module, program, options):
    for call in calls(module, "old"):
        fix = Fix("renamed", {module.path: [Replace(call.func, "new")]})
        yield module.finding(call, "TEST001", "old() is old", fix)


def complain(module, program, options):
    for call in calls(module, "bad"):
        message = ast.literal_eval(call.args[0]) if call.args else "bad() is bad"
        yield module.finding(call, "TEST002", message)


def rename_in_pairs(module, program, options):
    """`pair()` and the `partner()` of the file `other` change together, and gain a line."""
    for call in calls(module, "pair"):
        other = program.project.module(program.project.locate(module.path, "other"))
        edits = {
            module.path: [Replace(call.func, "paired"), Insert(module.tree.body[0], "prepare()")],
            other.path: [Replace(partner.func, "partnered") for partner in calls(other, "partner")],
        }
        yield module.finding(call, "TEST003", "pair() is old", Fix("paired", edits))


def wrap(module, program, options):
    for first, last in zip(calls(module, "begin"), calls(module, "end"), strict=False):
        span = Wrap(module.statement(first), module.statement(last), "guard")
        fix = Fix("wrapped", {module.path: [span, Replace(first.func, "begun")]})
        yield module.finding(first, "TEST004", "begin() needs a guard", fix)


RULES = [
    Rule("TEST001", "rename", "Calls `old`.\n\nUse `new`.", ["old"], rename),
    Rule("TEST002", "complain", "Calls `bad`.", ["bad"], complain),
    Rule("TEST003", "pairs", "Calls `pair`.", ["pair"], rename_in_pairs),
    Rule("TEST004", "wrap", "Calls `begin`.", ["begin"], wrap),
]
PAIR = {"main.py": "import other\npair()\n", "other.py": "partner()\n"}


def plan_with(monkeypatch, plan):
    """Let `plan(project, options)` give the findings of APEX001 when files are fixed."""

    rule = all_rules()["APEX001"]._replace(triggers=(), check_program=partial(_planned, plan))
    monkeypatch.setitem(all_rules(), rule.code, rule)


def _planned(plan, program, options):
    return plan(program.project, options) if options.fixing else []
