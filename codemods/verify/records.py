"""Reads what ``amp_shim.recording`` wrote: files of JSON lines, for each process of a run."""

from __future__ import annotations

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

#: For each module, the dtypes that it ran in, each with the line that called the model.
Dtypes = dict[str, dict[str, str]]
#: A few numbers for a tensor. Two sketches are about as far apart as their tensors.
Sketch = list[float]


class CannotRun(Exception):
    """There is no verdict, for the reason given. ``output`` is the end of the command's."""

    def __init__(self, reason: str, output: str | None = None) -> None:
        super().__init__(reason)
        self.output = output


@dataclass(frozen=True)
class Pass:
    """A backward pass. The loss is unscaled."""

    loss: float
    scale: float | None
    is_dynamic: bool
    line: str
    #: The same for passes that the script makes at the same place.
    site: int
    #: Those of the modules that it went through, or with none, of its last matrix products.
    dtypes: list[str]
    #: By name, the dtype and line of each sum, and of each operation near the loss.
    operations: dict[str, list[tuple[str, str]]]
    #: Whether an overflow was forced in it. With no dynamic scale, its step was left out instead.
    forced: bool
    #: Whether its site has had that overflow and the step after it, and at which scale.
    follows_overflow: bool
    overflowed_at: float | None


@dataclass(frozen=True)
class Summary:
    """Of one tensor for each parameter: their norms, and their sketches end to end."""

    norms: list[float]
    sketch: Sketch

    @property
    def norm(self) -> float:
        return math.hypot(*self.norms)


@dataclass(frozen=True)
class Update:
    """An update that was applied."""

    names: list[str | None]
    #: The size and the settings of each parameter group.
    groups: list[tuple[int, dict[str, Any]]]
    #: The norm of each parameter, and of what the script did to it since the step before.
    weights: list[float]
    edits: list[float]
    gradients: Summary
    changes: Summary
    #: The changes, with each element times its gradient.
    weighted_changes: Summary


@dataclass(frozen=True)
class Step:
    """An optimizer step and all since the one before. A skipped step has no update."""

    passes: list[Pass]
    update: Update | None
    line: str
    trained: Dtypes
    evaluated: Dtypes
    #: Buffers, and the weights that no optimizer holds.
    state: dict[str, Sketch]
    #: Each of torch's clips: "norm" or "value", and its limit.
    clips: list[tuple[str, float]]
    inputs: float | None
    seconds: float
    memory: int | None


@dataclass
class Run:
    ranks: dict[int, list[Step]] = field(default_factory=dict)
    #: The backward passes of a run that was stopped because no step followed them.
    stalled: list[Pass] = field(default_factory=list)
    called_a_model: bool = False
    #: "apex" if it was imported, "half weights" if O2 or O3 was asked for, "forced" once a gradient
    #: was made to overflow, "emulated" if the CPU stood in for a GPU that the script used, and
    #: "other device" if a model ran on a type of device that no autocast block named.
    facts: set[str] = field(default_factory=set)
    #: For each changed file, the lines that ran. Line 0 stands for reading it as data.
    lines: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    #: The exit status, or None if the run was stopped.
    status: int | None = None
    output: str = ""

    @property
    def steps(self) -> list[Step]:
        """Those of the first rank."""
        return self.ranks[min(self.ranks)] if self.ranks else []

    def all_steps(self) -> Iterator[Step]:
        for steps in self.ranks.values():
            yield from steps

    def passes(self) -> list[Pass]:
        return [each for step in self.all_steps() for each in step.passes] + self.stalled

    def scales(self) -> list[float]:
        return [each.scale for each in self.passes() if each.scale]

    def dynamic_scales(self) -> list[float]:
        return [each.scale for each in self.passes() if each.scale and each.is_dynamic]

    def dtypes(self) -> set[str]:
        """Those that training ran in."""
        of_modules = (seen for step in self.all_steps() for seen in step.trained.values())
        return set().union(*of_modules, *(each.dtypes for each in self.passes()))


class Reader:
    """Follows the files of a run while they grow. Lines under ``root`` are named from there."""

    def __init__(self, folder: Path, root: Path) -> None:
        self.run = Run()
        #: For each rank, whether it has taken all of its steps and waits to be ended.
        self.stopped: dict[int, bool] = {}
        self._folder = folder
        self._root = json.dumps(f"{root}{os.sep}").removesuffix('"').encode()
        self._offsets: Counter[Path] = Counter()

    def read(self) -> None:
        for record in sorted(self._new_records("*.jsonl"), key=lambda record: record.pop("time")):
            self._add(**record)
        for name, line in self._new_records("*.lines"):
            self.run.lines[name].add(line)

    def _new_records(self, pattern: str) -> Iterator[Any]:
        for path in self._folder.glob(pattern):
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                for line in (line for line in file.read().splitlines(True) if line.endswith(b"\n")):
                    self._offsets[path] += len(line)
                    yield json.loads(line.replace(self._root, b'"'))

    def _add(self, event: str, rank: int, facts: list[str], **fields: Any) -> None:
        self.run.called_a_model = True
        self.run.facts.update(facts)
        self.stopped[rank] = self.stopped.get(rank, False) or event == "stop"
        passes = [Pass(**each) for each in fields.pop("passes", [])]
        if event == "stall":
            self.run.stalled = passes
        elif event == "step":
            if update := fields.pop("update"):
                update |= {k: Summary(**v) for k, v in update.items() if isinstance(v, dict)}
            step = Step(passes, update and Update(**update), **fields)
            self.run.ranks.setdefault(rank, []).append(step)
