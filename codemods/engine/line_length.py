"""How long a project lets its lines be."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from codemods.engine.settings import SettingError, load_tables
from codemods.program.project import Project

#: Files, and the tables in them, in the order in which they count.
_TABLES = (
    (".ruff.toml", ()),
    ("ruff.toml", ()),
    ("pyproject.toml", ("tool", "ruff")),
    ("pyproject.toml", ("tool", "black")),
    ("pyproject.toml", ("tool", "flake8")),
    (".flake8", ("flake8",)),
    ("setup.cfg", ("flake8",)),
    ("tox.ini", ("flake8",)),
    ("setup.cfg", ("pycodestyle",)),
)
_KEYS = ("line-length", "line_length", "max-line-length", "max_line_length")
_COMMON_LIMITS = (79, 88, 100, 120)


def of_project(project: Project) -> int:
    """What its formatter or linter is set to, or else the limit that 99 in 100 lines keep to."""
    if not project.targets:
        return _COMMON_LIMITS[0]
    folders = project.folders_from(min(project.targets).parent)
    shared = (f for f in folders if all(path.is_relative_to(f) for path in project.targets))
    if configured := next((length for folder in shared for length in _configured(folder)), None):
        return configured
    lines = (line for source in project.readable(project.targets) for line in source.lines)
    lengths = sorted(filter(None, (len(line.rstrip()) for line in lines))) or [0]
    usual = lengths[len(lengths) * 99 // 100]
    return next((limit for limit in _COMMON_LIMITS if limit >= usual), usual)


def _configured(folder: Path) -> Iterator[int]:
    for name, keys in _TABLES:
        # These settings are meant for other tools, so a fault in them is none of our business.
        with suppress(OSError, ValueError, SettingError):
            table: object = load_tables(folder / name) if (folder / name).is_file() else {}
            for key in keys:
                table = table.get(key) if isinstance(table, Mapping) else None
            if isinstance(table, Mapping):
                yield from (int(str(table[key])) for key in _KEYS if key in table)
