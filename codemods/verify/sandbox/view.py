"""Chooses how this system can isolate a command, and starts it there."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from codemods.verify.sandbox import landlock, links

#: New contents, by path from the top of the project.
Changes = Mapping[str, bytes]
Method = Literal["overlay", "overlay in memory", "landlock", "none"]

_SUPERVISOR = (
    "import sys; sys.path.append(sys.argv[1]);"
    "from codemods.verify.sandbox.supervisor import main; sys.exit(main(sys.argv[2]))"
)
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s=:,'"])/[^\s=:,'";]+""")
_KERNEL = ("/dev", "/proc", "/sys")


class Sandbox:
    def __init__(self, project: Path, command: Sequence[str]) -> None:
        self.project, self.command = project, command
        # Search paths and programs are left as they are.
        texts = [*command[1:], *(v for k, v in os.environ.items() if not k.endswith("PATH"))]
        #: The paths that the command or its environment names.
        self.named = {path for text in texts for path in _paths_in(text)}
        given = (_nearest_folder(path) for path in (*self.named, "/tmp", "/var/tmp"))
        found = {*links.folders_of(project), *given, Path.cwd()}
        #: The folders in which the command is likely to write.
        self.places = {place for place in found if not _is_the_kernels(place)} | {project}
        # Docker's own file system is an overlay, which cannot hold the layers of another.
        methods: list[Method] = ["overlay", "overlay in memory"]
        fallback: Method = "landlock" if landlock.version() else "none"
        self.method: Method = next((each for each in methods if self._works(each)), fallback)

    @contextlib.contextmanager
    def view(self, changes: Changes, method: Method | None = None) -> Iterator[View]:
        with tempfile.TemporaryDirectory(prefix="amp-verify-") as name:
            view = View(self, method or self.method, Path(name).resolve(), changes)
            view.shared.mkdir()
            yield view

    def _works(self, method: Method) -> bool:
        probe = [sys.executable, "-ISc", "import tempfile; tempfile.mkdtemp(dir='.')"]
        with (
            self.view({}, method) as view,
            open(os.devnull, "wb") as nowhere,
            view.start(probe, os.environ, nowhere) as process,
        ):
            return process.wait() == 0


@dataclass(frozen=True)
class View:
    """One use of a sandbox."""

    sandbox: Sandbox
    method: Method
    scratch: Path
    changes: Changes

    @property
    def shared(self) -> Path:
        """The one folder whose contents are the same to the command and to us."""
        return self.scratch / "shared"

    @property
    def mirror(self) -> Path | None:
        """What stands for ``/``, if the command does not find the files at their own paths."""
        return None if self.method.startswith("overlay") else self.scratch / "mirror"

    def place_of(self, path: Path) -> Path:
        return self.mirror / path.relative_to("/") if self.mirror else path

    def translate(self, text: str) -> str:
        """Point the absolute paths in an argument or a variable at the mirror."""
        if not self.mirror:
            return text
        project = re.escape(str(self.sandbox.project))
        named = map(re.escape, sorted(self.sandbox.named, key=len, reverse=True))
        ends = r"\s=:,'\";"
        paths = "|".join([f"{project}(?![^/{ends}])", *(f"{path}(?![^{ends}])" for path in named)])
        return re.sub(f"(?<![^{ends}])(?:{paths})", lambda path: f"{self.mirror}{path[0]}", text)

    @contextlib.contextmanager
    def start(
        self, command: Sequence[str], environment: Mapping[str, str], output: IO[bytes]
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Run a command. When the block ends, so has every process that it started."""
        project, cwd = self.sandbox.project, self.place_of(Path.cwd())
        targets = {
            Path(os.path.realpath(project / name)): new for name, new in self.changes.items()
        }
        places = self.sandbox.places | {_nearest_folder(path) for path in targets}
        copies = {}
        for index, (path, content) in enumerate(targets.items()):
            copy = self.scratch / f"change-{index}"
            copy.write_bytes(content)
            copies[str(self.place_of(path))] = str(copy)
        environment = dict(environment)
        if self.mirror:
            links.mirror(self.mirror, project, places)
            environment["TMPDIR"] = tempfile.mkdtemp(dir=self.scratch)
        spec = {
            "command": list(map(self.translate, command)),
            "cwd": str(cwd),
            "method": self.method,
            "scratch": str(self.scratch),
            "shared": str(self.shared),
            "places": list(map(str, places)),
            "changes": copies,
        }
        (self.scratch / "spec").write_text(json.dumps(spec))
        process = subprocess.Popen(
            [
                sys.executable,
                "-ISBc",
                _SUPERVISOR,
                Path(__file__).parents[3],
                self.scratch / "spec",
            ],
            env={**environment, "PWD": str(cwd)},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C must not reach a script that saves on Ctrl-C.
        )
        try:
            yield process
        finally:
            process.communicate()


def _paths_in(text: str) -> Iterator[str]:
    """Those that the command could write to. A text with spaces may be one path or hold several."""
    for path in {text, *_ABSOLUTE_PATH.findall(text)}:
        is_program = os.path.isfile(path) and os.access(path, os.X_OK)
        if path.startswith("/") and not is_program and ":" not in path:
            folder = _nearest_folder(path)
            if folder != folder.parent and not _is_the_kernels(folder):
                yield path


def _nearest_folder(path: str | Path) -> Path:
    real = Path(os.path.realpath(path))
    return next(folder for folder in (real, *real.parents) if os.path.isdir(folder))


def _is_the_kernels(path: Path) -> bool:
    return any(map(path.is_relative_to, _KERNEL)) and Path("/dev/shm") not in path.parents
