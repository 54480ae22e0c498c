"""The native form of an ``initialize`` with no optimizer: autocast around each model call."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence

from codemods.edits import Insert, Wrap
from codemods.migration import hazards
from codemods.migration.apex.setups import Setup, remove_setup
from codemods.migration.forwards import Forwards
from codemods.migration.native.creation import creations
from codemods.migration.native.enabled import render
from codemods.migration.native.spelling import Spelling
from codemods.migration.native.wiring import Wiring
from codemods.migration.operations import Operations
from codemods.migration.regions import Regions
from codemods.migration.switch import Switch
from codemods.migration.training import Unit
from codemods.program.syntax import calls_under, last_name
from codemods.training.obstacle import Obstacle

_REMEDY = "delete `initialize` and run the model under torch.autocast"
#: What may be done to a model without running it.
_MANAGEMENT = frozenset(
    """buffers cpu cuda eval float load_state_dict modules named_modules named_parameters parameters
    requires_grad_ state_dict to train""".split()
)


def rewrite_inference(setups: Sequence[Setup], switch: Switch, spelling: Spelling) -> None:
    patch = spelling.patch
    ops = Operations(switch.calls, setups)
    _check(setups, ops, switch)
    # There is no scaler to say whether amp is on, so a plain flag takes its way through the code.
    unit = Unit({s.models: s for s in setups}, set(ops.models.holders), set(), [], is_plural=False)
    regions = Regions(Forwards([unit], ops, switch))
    if not regions.found:
        raise Obstacle(setups[0].call, "no call of this model was found", _REMEDY)
    hazards.check_casts(regions, switch, patch)
    emptied = [ops.program.statement(s.call) for s in setups if remove_setup(s, patch)]
    flags = _make_flag(unit, regions, emptied, switch, spelling)
    for region in regions.found:
        first, last = region.statements[0], region.statements[-1]
        options = [f"enabled={flags[first]}"] if flags else []
        patch.add(Wrap(first, last, spelling.autocast(first, *options)))
    patch.note(
        setups[0].call, "the model's outputs now stay fp16 after `.cpu()`, which apex widened"
    )


def _check(setups: Sequence[Setup], ops: Operations, switch: Switch) -> None:
    program = ops.program
    for setup in setups:
        if not setup.levels <= {"O0", "O1"}:
            reason = "with no optimizer, O2 and O3 halve the weights, which autocast does not"
            raise Obstacle(setup.call, reason, "use O1")
    for node in ops.models.exits:
        call = program.call_around(node)
        is_setup = call in ops.setup_calls or last_name(call) in ("isinstance", "print")
        if not (is_setup or switch.is_off(node)):
            raise Obstacle(node, "the model goes where its calls cannot be followed", _REMEDY)
    for holder in ops.models.holders:
        method = program.call_of(program.parent(holder) or holder)
        is_known = method is None or last_name(method) in _MANAGEMENT or ops.is_forward(method)
        if not is_known and isinstance(program.parent(holder), ast.Attribute):
            raise Obstacle(holder, f"`{last_name(method)}` may or may not run the model", _REMEDY)
    for routine in dict.fromkeys(map(program.routine, ops.models.holders)):
        for call in calls_under(routine.body):
            if last_name(call) == "backward":
                raise Obstacle(call, "the model trains although amp has no optimizer", "pass it")


def _make_flag(
    unit: Unit, regions: Regions, emptied: Collection[ast.stmt], switch: Switch, spelling: Spelling
) -> dict[ast.AST, str]:
    """The name of the flag at each region. Empty if amp is always on."""
    patch = spelling.patch
    starts = [region.statements[0] for region in regions.found]
    name = patch.shared_name(["use_amp", "use_autocast"], [*starts, *unit.members])
    wiring = Wiring(unit, name, starts, switch)
    made = [(c, render(c.terms, spelling.quote(c.statement))) for c in creations(wiring, emptied)]
    if not any(value for _, value in made):
        return {}
    patch.add(*wiring.edits)
    for creation, value in sorted(made, key=lambda pair: pair[0].after):
        patch.add(
            Insert(creation.statement, f"{creation.target} = {value or True}", creation.after)
        )
    return wiring.at
