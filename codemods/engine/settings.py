"""Settings, from the command line, ``pyproject.toml`` and ``setup.cfg``."""

from __future__ import annotations

import codecs
import configparser
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NamedTuple

from codemods.findings import Options
from codemods.rules import Rule, all_rules

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SECTION = "amp-migrate"
_LIKE_OURS = r"(?i)amp.?(?:mig|shim)"
_FIRST_NATIVE_AMP = (1, 6)


class SettingError(Exception):
    """A setting is unknown or has a wrong value. Nothing has been changed yet."""


class Settings(NamedTuple):
    """A settings file can hold the fields that have a parser below."""

    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    device_type: str = Options().device_type
    to: Literal["native", "shim"] = Options().to
    target_torch: tuple[int, int] | None = None
    add_amp: bool = False
    dtype: Literal["float16", "bfloat16"] = Options().dtype
    opt_level: Literal["O1"] | None = None
    may_add_files: bool = True

    @property
    def options(self) -> Options:
        return Options(**{k: v for k, v in self._asdict().items() if k in Options._fields})

    @property
    def rules(self) -> list[Rule]:
        chosen = (rule for code, rule in all_rules().items() if code.startswith(self.select or ""))
        kept = (rule for rule in chosen if not self.ignores(rule.code))
        return [r._replace(only_reports=r.changes_results and not self.select) for r in kept]

    def ignores(self, code: str) -> bool:
        """Where ``select`` and ``ignore`` both match, the longer prefix wins."""
        ignored, selected = (
            max((len(prefix) for prefix in prefixes if code.startswith(prefix)), default=0)
            for prefixes in (self.ignore, self.select)
        )
        return ignored > 0 and ignored >= selected


class SettingsFile(NamedTuple):
    folder: Path
    settings: Settings


class SettingsFiles:
    """Finds the settings files above a folder, and reads each once."""

    def __init__(self) -> None:
        self._found: dict[Path, tuple[SettingsFile, ...]] = {}

    def above(self, folder: Path) -> tuple[SettingsFile, ...]:
        """Nearest first, up to the top of the repository. Raises SettingError."""
        if folder not in self._found:
            is_top = folder == folder.parent or os.path.exists(os.path.join(folder, ".git"))
            outer = () if is_top else self.above(folder.parent)
            own = filter(None, (_read(folder / name) for name in ("pyproject.toml", "setup.cfg")))
            self._found[folder] = (*own, *outer)
        return self._found[folder]


def parse(key: str, value: object) -> Any:
    """The value of one setting, as ``Settings`` holds it. Raises SettingError."""
    return _PARSERS[key](value)


def unknown(kind: str, word: str, known: Iterable[str]) -> SettingError:
    [nearest] = get_close_matches(word, list(known), n=1, cutoff=0)
    return SettingError(f"unknown {kind} {word!r}; did you mean {nearest!r}?")


def _read(path: Path) -> SettingsFile | None:
    try:
        # A broken file that is only meant for other tools is none of our business.
        if not (os.path.isfile(path) and re.search(_LIKE_OURS, _text(path))):
            return None
        table = _section(path)
        return None if table is None else SettingsFile(path.parent, _settings(table))
    except (OSError, ValueError, SettingError) as error:
        raise SettingError(f"{path}: {error}") from error


def _text(path: Path) -> str:
    """PowerShell writes UTF-16, and settings that went unseen would leave no file excluded."""
    is_utf16 = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return path.read_text("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def load_tables(path: Path) -> Mapping[str, Any]:
    """The contents of a TOML or INI file. Raises OSError, ValueError or SettingError."""
    if path.suffix == ".toml":
        return tomllib.loads(_text(path))
    # Keys under [DEFAULT] are for other tools, so no section is given that role.
    parser = configparser.ConfigParser(
        interpolation=None, default_section="", inline_comment_prefixes=("#", ";")
    )
    try:
        parser.read_string(_text(path), source=path.name)
    except configparser.Error as error:
        raise SettingError(" ".join(error.message.split())) from error
    return {name: dict(parser[name]) for name in parser.sections()}


def _section(path: Path) -> object:
    """Settings under a heading that is nearly ours would spare no file, so they are refused."""
    try:
        tables = dict(_named_tables(load_tables(path)))
    except (ValueError, SettingError):
        if re.search(r"amp[-_]migrate", _text(path)):
            raise
        return None
    is_toml = path.suffix == ".toml"
    ours = f"tool.{SECTION}" if is_toml else SECTION
    for name, table in tables.items():
        if name != ours and re.search(_LIKE_OURS, name) and _is_like_settings(table):
            raise unknown("section", name, [ours])
    table = tables.get(ours)
    for key, value in table.items() if isinstance(table, dict) and not is_toml else ():
        if re.match(r"""[\s\[]*["']""", value):
            raise SettingError(f"{key}: values in setup.cfg take no quotes or brackets")
    return table


def _is_like_settings(table: object) -> bool:
    """As against the table that lists amp-shim as a dependency."""
    if not isinstance(table, dict):
        return False
    return not table or any(get_close_matches(key.lower(), _PARSERS, cutoff=0.65) for key in table)


def _named_tables(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        yield prefix + (f'"{key}"' if "." in key else key), value
        if isinstance(value, dict):
            yield from _named_tables(value, f"{prefix}{key}.")


def _settings(table: object) -> Settings:
    if not isinstance(table, dict):
        raise SettingError(f"{SECTION} must be a table")
    values = {}
    for key, value in table.items():
        if key not in _PARSERS:
            raise unknown("key", key, _PARSERS)
        try:
            values[key.replace("-", "_")] = parse(key, value)
        except SettingError as error:
            raise SettingError(f"{key}: {error}") from error
    return Settings(**values)


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise SettingError(f"expected a string in quotes, not {value!r}")
    return value.strip()


def _strings(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else re.split(r"[,\n]", _string(value))
    return tuple(filter(None, map(_string, items)))


def _patterns(value: object) -> tuple[str, ...]:
    patterns = _strings(value)
    for pattern in patterns:
        if re.search(r"^\^|^\(\?|\$$|\||/\.\*$|\.\*.*\\\.|\{[^}]*(?:,|$)", pattern):
            raise SettingError(f"{pattern!r} is not a pattern as in .gitignore, such as vendor/")
        if not pattern.isprintable():  # As from "vendor\test" in TOML.
            raise SettingError(f"{pattern!r} holds a control character; write folders with /")
    return patterns


def _codes(value: object) -> tuple[str, ...]:
    prefixes = tuple(" ".join(_strings(value)).replace(",", " ").upper().split())
    for prefix in prefixes:
        if not any(code.startswith(prefix) for code in all_rules()):
            families = {code.rstrip("0123456789") for code in all_rules()}
            raise unknown("code", prefix, [*all_rules(), *families])
    return prefixes


def _device_type(value: object) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name := _string(value)):
        raise SettingError(f"expected a device type such as cuda or cpu, not {name!r}")
    return name


def _to(value: object) -> str:
    if (name := _string(value)) not in ("native", "shim"):
        raise unknown("value", name, ("native", "shim"))
    return name


def _opt_level(value: object) -> str:
    if (level := _string(value)) != "O1":
        raise SettingError(f"native code runs at O1 (with the letter O), not at {level!r}")
    return level


def _version(value: object) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,4})(?:\.([0-9]{1,4})(?:[.+a-z].*)?)?", _string(value))
    if not match:
        raise SettingError(f"expected a version such as 1.13 or 2.1.0, not {value!r}")
    version = int(match[1]), int(match[2] or 0)
    if version < _FIRST_NATIVE_AMP:
        raise SettingError(f"torch {value} has no native amp, which came with 1.6")
    return version


_PARSERS: dict[str, Callable[[object], object]] = {
    "select": _codes,
    "ignore": _codes,
    "exclude": _patterns,
    "device-type": _device_type,
    "to": _to,
    "opt-level": _opt_level,
    "target-torch": _version,
}
