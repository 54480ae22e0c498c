"""Runs the command once with the recorder in it, and stops it after its steps."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from codemods.verify.records import CannotRun, Reader, Run
from codemods.verify.sandbox.view import Changes, Sandbox, View

_SHIM = Path(__file__).resolve().parents[2] / "amp_shim"
_BOOT = os.pathsep.join(str(_SHIM / part / "boot") for part in ("launcher", "recording"))
_PYTHONS = ("python", "python3", "torchrun", "accelerate", "deepspeed")
_POLL_SECONDS = 0.05
# How long the other ranks get once one has stopped. They may be waiting for it.
_GRACE_SECONDS = 30
_OUTPUT_BYTES, _OUTPUT_LINES = 8192, 20


@dataclass(frozen=True)
class Variant:
    """One way to run the command."""

    label: str
    changes: Changes
    #: The run stops if this many backward passes go by without a step.
    passes: int = 2000
    #: The highest loss scale to start from.
    scale: float | None = None
    #: Whether the weights are set near their start after each step.
    pin: bool = False
    #: Whether an overflow is forced for each optimizer.
    overflow: bool = True
    #: Whether ``amp.initialize`` takes O2 and O3 for O1.
    as_o1: bool = False
    #: Whether the CPU stands in for a GPU, if there is none.
    cpu: bool = False


@dataclass(frozen=True)
class Runner:
    sandbox: Sandbox
    steps: int
    seed: int
    timeout: float | None
    #: The files in which the two versions differ.
    changed: Sequence[str]
    #: Is told a run's label and its steps so far.
    progress: Callable[[str, int], None]

    def __call__(self, variant: Variant) -> Run:
        self.progress(variant.label, 0)
        with self.sandbox.view(variant.changes) as view:
            records, log = view.shared / "records", view.shared / "output"
            records.mkdir()
            reader = Reader(records, view.place_of(self.sandbox.project))
            environment = self._environment(view, variant, records)
            with (
                log.open("ab") as output,
                view.start(self.sandbox.command, environment, output) as process,
            ):
                in_time = self._follow(process, reader, variant.label)
                reader.run.status = process.returncode
            reader.run.output = _end_of(log).replace(str(view.mirror or ""), "")
        if not in_time:
            raise CannotRun(
                f"The run '{variant.label}' took more than {self.timeout:g} seconds.",
                reader.run.output,
            )
        return reader.run

    def _follow(self, process: subprocess.Popen[bytes], reader: Reader, label: str) -> bool:
        """Wait until the command ends or has taken its steps. False if the time ran out first."""
        started = last_running = time.monotonic()
        while True:
            has_ended = process.poll() is not None
            reader.read()
            self.progress(label, len(reader.run.steps))
            stopped, now = reader.stopped.values(), time.monotonic()
            if not any(stopped):
                last_running = now
            if has_ended or (stopped and all(stopped)) or now - last_running > _GRACE_SECONDS:
                return True
            if self.timeout and now - started > self.timeout:
                return False
            time.sleep(_POLL_SECONDS)

    def _environment(self, view: View, variant: Variant, records: Path) -> dict[str, str]:
        settings = {
            "folder": str(records),
            "steps": self.steps,
            "seed": self.seed,
            **{name: value for name, value in vars(variant).items() if name != "changes"},
            "project": str(self.sandbox.project),
            "shared": str(view.shared),
            "mirror": view.mirror and str(view.mirror),
            "changed": list(self.changed),
        }
        inherited = {name: view.translate(value) for name, value in os.environ.items()}
        return {
            "PYTHONHASHSEED": str(self.seed),
            **inherited,
            "AMP_SHIM_RECORD": json.dumps(settings),
            "AMP_SHIM_BOOT": _BOOT,
            "PATH": _path_with_wrappers(view.shared / "bin"),
            "PYTHONPATH": os.pathsep.join(filter(None, [_BOOT, inherited.get("PYTHONPATH")])),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "TORCH_COMPILE_DISABLE": "1",  # Compiled code would not call the recorder's hooks.
            "TORCHDYNAMO_DISABLE": "1",
        }


def _path_with_wrappers(folder: Path) -> str:
    """Scripts replace PYTHONPATH, and only a Python that has amp-shim reads AMP_SHIM_BOOT."""
    folder.mkdir()
    for name in _PYTHONS:
        if program := shutil.which(name):
            (folder / name).write_text(
                "#!/bin/sh\n"
                f'export PYTHONPATH={shlex.quote(_BOOT)}"${{PYTHONPATH:+:$PYTHONPATH}}"\n'
                f"HERE={shlex.quote(str(folder))}:\n"
                # A version manager's stand-in for python searches PATH again.
                'PATH="${PATH%%"$HERE"*}${PATH#*"$HERE"}"\n'
                f'exec {shlex.quote(os.path.abspath(program))} "$@"\n'
            )
            (folder / name).chmod(0o755)
    return os.pathsep.join([str(folder), *os.get_exec_path()])


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _OUTPUT_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    return "\n".join([line for line in lines if line.strip()][-_OUTPUT_LINES:])
