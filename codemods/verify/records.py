"""Reads what ``amp_shim.recording`` wrote: a file of JSON lines for each process of a run."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VERSION = 1

#: For each module, the dtypes that it ran in, each with the line that called the model.
Dtypes = dict[str, dict[str, str]]


class CannotRun(Exception):
    """The runs cannot be made or read, for the reason given."""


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
        self._folder = folder
        self._root = f"{root}{os.sep}"
        self._offsets: dict[Path, int] = {}
        self._stopped: dict[int, bool] = {}

    def stopped(self) -> list[bool]:
        """For each rank, whether it has taken all of its steps and waits to be ended."""
        return list(self._stopped.values())

    def read(self) -> None:
        records = [record for path in self._folder.iterdir() for record in self._new_records(path)]
        for record in sorted(records, key=lambda record: record["time"]):
            self._add(record)

    def _new_records(self, path: Path) -> Iterator[dict[str, Any]]:
        with path.open("rb") as file:
            file.seek(self._offsets.get(path, 0))
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offsets[path] = self._offsets.get(path, 0) + len(line)
                record = json.loads(line)
                if record["version"] != VERSION:
                    raise CannotRun(
                        "The command uses another release of amp-shim than amp-migrate does. "
                        "Install the same one for both."
                    )
                yield record

    def _add(self, record: dict[str, Any]) -> None:
        event, rank = record["event"], record["rank"]
        self.run.called_a_model = True
        self.run.imported_apex |= record["apex"]
        self._stopped[rank] = self._stopped.get(rank, False) or event == "stop"
        passes = [
            Pass(each["loss"], each["scale"], self._short(each["line"]))
            for each in record.get("passes", [])
        ]
        if event == "stall":
            self.run.stalled = passes
        elif event == "step":
            step = Step(
                passes,
                Update(**record["update"]) if record["update"] else None,
                self._short(record["line"]),
                self._dtypes(record["trained"]),
                self._dtypes(record["evaluated"]),
                record["inputs"],
                record["seconds"],
                record["memory"],
            )
            self.run.ranks.setdefault(rank, []).append(step)

    def _dtypes(self, dtypes: Dtypes) -> Dtypes:
        return {
            module: {dtype: self._short(line) for dtype, line in seen.items()}
            for module, seen in dtypes.items()
        }

    def _short(self, line: str) -> str:
        return line.removeprefix(self._root)
