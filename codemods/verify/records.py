"""Reads what ``amp_shim.recording`` wrote: a file of JSON lines for each process of a run."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

#: For each module, the dtypes that it ran in, each with the line that called the model.
Dtypes = dict[str, dict[str, str]]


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
    line: str


@dataclass(frozen=True)
class Update:
    """An update that was applied, as one name and four norms for each parameter."""

    names: list[str | None]
    weights: list[float]
    gradients: list[float]
    changes: list[float]
    #: Of the change with each element times its gradient.
    weighted_changes: list[float]


@dataclass(frozen=True)
class Step:
    """An optimizer step and all since the one before. A skipped step has no update."""

    passes: list[Pass]
    update: Update | None
    line: str = ""
    trained: Dtypes = field(default_factory=dict)
    evaluated: Dtypes = field(default_factory=dict)
    inputs: float | None = None
    seconds: float = 0.0
    memory: int = 0


@dataclass
class Run:
    ranks: dict[int, list[Step]] = field(default_factory=dict)
    #: The backward passes of a run that was stopped because no step followed them.
    stalled: list[Pass] = field(default_factory=list)
    called_a_model: bool = False
    imported_apex: bool = False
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

    def scales(self) -> list[float]:
        passes = [each for step in self.all_steps() for each in step.passes] + self.stalled
        return [each.scale for each in passes if each.scale]

    def dtypes(self) -> set[str]:
        """Those that training ran in."""
        return {d for step in self.all_steps() for seen in step.trained.values() for d in seen}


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
        records = [record for path in self._folder.iterdir() for record in self._new_records(path)]
        for record in sorted(records, key=lambda record: record["time"]):
            self._add(**record)

    def _new_records(self, path: Path) -> Iterator[dict[str, Any]]:
        with path.open("rb") as file:
            file.seek(self._offsets[path])
            for line in (line for line in file.read().splitlines(True) if line.endswith(b"\n")):
                self._offsets[path] += len(line)
                yield json.loads(line.replace(self._root, b'"'))

    def _add(self, event: str, rank: int, apex: bool, **fields: Any) -> None:
        del fields["version"], fields["time"]
        self.run.called_a_model = True
        self.run.imported_apex |= apex
        self.stopped[rank] = self.stopped.get(rank, False) or event == "stop"
        passes = [Pass(**each) for each in fields.pop("passes", [])]
        if event == "stall":
            self.run.stalled = passes
        elif event == "step":
            update = fields.pop("update")
            step = Step(passes, update and Update(**update), **fields)
            self.run.ranks.setdefault(rank, []).append(step)
