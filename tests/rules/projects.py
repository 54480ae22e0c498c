"""Run rules over a small project, and hold every run to what all rules promise."""

import re
import textwrap

from codemods.engine import passes as engine
from codemods.findings import Options
from codemods.program.project import Project
from codemods.rules import all_rules

_MARK = re.compile(r"  # ((?:AMP|APEX)\d{3})\b.*")


def _texts(files):
    files = {"train.py": files} if isinstance(files, str) else files
    return {name: textwrap.dedent(text).lstrip("\n") for name, text in files.items()}


def _project(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    paths = [root / name for name in texts]
    return Project(root, paths, lambda folder: paths)


def _rules(codes):
    return [rule for code, rule in all_rules().items() if code.startswith(codes)]


def findings(root, files, codes, **options):
    """What `check` reports, which must be the same with the triggers off."""
    texts, rules = _texts(files), _rules(codes)
    result = engine.check(_project(root, texts), rules, Options(**options))
    untriggered = [rule._replace(triggers=()) for rule in rules]
    again = engine.check(_project(root, texts), untriggered, Options(**options))
    assert (result.errors, again.errors) == ({}, {})
    assert again.remaining == result.remaining
    return result.remaining


def assert_marked(root, files, codes, **options):
    """The findings are exactly the lines that end in a comment with a rule's code."""
    expected = [
        (name, number, match[1])
        for name, text in _texts(files).items()
        for number, line in enumerate(text.splitlines(), 1)
        if (match := _MARK.search(line))
    ]
    found = findings(root, files, codes, **options)
    places = [(f.path.relative_to(root).as_posix(), f.line, f.code) for f in found]
    assert sorted(places) == sorted(expected)


def migrate(root, files, codes, **options):
    """The new text of the first file, and the result. CRLF and a second run are checked too."""

    def run(texts):
        result = engine.migrate(_project(root, texts), _rules(codes), Options(**options))
        assert result.errors == {}
        new = {p.relative_to(root).as_posix(): c[1].text for p, c in result.changes.items()}
        return texts | new, result

    def crlf(texts):
        return {name: text.replace("\n", "\r\n") for name, text in texts.items()}

    before = _texts(files)
    after, result = run(before)
    assert run(crlf(before))[0] == crlf(after)
    assert run(after)[0] == after
    return next(iter(after.values())), result


def assert_rewritten(root, files, expected, codes, **options):
    """`expected` is the new text of the first file, or None if it must stay as it is."""
    text, result = migrate(root, files, codes, **options)
    assert text == next(iter(_texts(expected or files).values()))
    return result
