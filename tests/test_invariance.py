"""Renaming variables, adding comments and reformatting change no finding and no fix."""

import ast
import builtins
import io
import random
import re
import tokenize
from pathlib import Path

import pytest

from tests import harness

CASES = harness.load(*sorted(Path(__file__).parent.rglob("cases/*.toml")))
#: Each would mislead a rule that read text in place of the tree.
COMMENTS = [
    "# see def of the loss",
    "# from apex import amp",
    "# class Old: a, b = x.chunk(2); a += 1",
    "# with torch.no_grad(): (",
    "# scaler.unscale_(optimizer) isn't needed under jit",
    '# """ inplace=True ]',
]


@pytest.mark.parametrize("case", CASES)
def test_spelling_changes_nothing(case, tmp_path):
    files = case.before
    if not all(map(_can_be_respelled, files.items())):
        pytest.skip("its meaning lies in a comment, or outside Python's syntax")
    generator = random.Random(case.name)
    new_names = {
        name: f"v{generator.randrange(10**6)}" for name in _variables(files, keep=case.names)
    }
    variant = {
        path: _reformatted(_renamed(text, new_names), generator) if path.endswith(".py") else text
        for path, text in files.items()
    }
    settings = {"select": case.select, **case.options}

    found = [_findings(tmp_path, texts, settings) for texts in (files, variant)]
    assert found[1] == found[0], "\n".join(variant.values())
    plain, respelled = (harness.fix(tmp_path, texts, **settings) for texts in (files, variant))
    assert _codes(respelled) == _codes(plain)
    if case.extra.get("follows_layout"):  # Its fix writes a call over several lines another way.
        return
    for path in (path for path in files if path.endswith(".py")):
        _assert_same_code(plain.files[path], respelled.files[path], variant[path], new_names)


def _can_be_respelled(file):
    path, text = file
    if not path.endswith(".py"):
        return not path.endswith(".ipynb")
    try:
        ast.parse(text)
    except SyntaxError:
        return False
    return "noqa" not in text


def _variables(files, keep):
    """The names that are only ever variables, and so can be changed everywhere at once."""
    bound, fixed = set(), {"self", "cls", *keep, *dir(builtins)}
    trees = [ast.parse(text) for path, text in files.items() if path.endswith(".py")]
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.Name):
            bound.update([node.id] if isinstance(node.ctx, ast.Store) else [])
        else:  # Attributes, keywords, imports, definitions, strings and `global`.
            for _, value in ast.iter_fields(node):
                words = value if isinstance(value, list) else [value]
                fixed.update(w for s in words if isinstance(s, str) for w in s.split("."))
    return sorted(name for name in bound - fixed if not name.startswith("__"))


def _renamed(text, new_names):
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = new_names.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = new_names.get(node.arg, node.arg)
    return ast.unparse(tree) + "\n"


def _reformatted(text, generator):
    """The same tree, with comments and line breaks between its tokens."""
    lines, insertions = text.splitlines(keepends=True), []
    depth, strings, loops = 0, 0, []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        kind, word = tokenize.tok_name[token.type], token.string
        strings += (kind == "FSTRING_START") - (kind == "FSTRING_END")
        if strings or kind not in ("OP", "NAME", "NEWLINE"):
            continue
        depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        comment = generator.choice(COMMENTS)
        if word == "for":
            loops.append(depth)
            insertions.append((token.end, f" (  {comment}\n"))
        elif word == "in" and loops[-1:] == [depth]:
            loops.pop()
            insertions.append((token.start, "\n) "))
        elif generator.random() < 0.6:
            continue
        elif kind == "NEWLINE":
            insertions.append((token.start, generator.choice(["  ", "\n", "\n\n  "]) + comment))
        elif depth and word in ("(", "[", "{", ",", "."):
            insertions.append((token.end, generator.choice(["", f"  {comment}"]) + "\n      "))
        elif word in ("import", ",") or word.endswith("="):
            insertions.append((token.end, " \\\n      "))
    for (line, column), added in reversed(insertions):
        lines[line - 1] = lines[line - 1][:column] + added + lines[line - 1][column:]
    assert ast.dump(ast.parse("".join(lines))) == ast.dump(ast.parse(text))
    return "".join(lines)


def _findings(root, files, settings):
    """Each finding's file, the number of its statement there, its code, and if it has a fix."""
    found = []
    for finding in harness.check(root, files, **settings):
        path, place = finding.path.relative_to(root).as_posix(), (finding.line, finding.column)
        nodes = ast.walk(ast.parse(files[path])) if path.endswith(".py") else ()
        number = sum(isinstance(n, ast.stmt) and (n.lineno, n.col_offset) < place for n in nodes)
        found.append((path, number, finding.code, finding.fix is not None))
    return sorted(found)


def _codes(fixed):
    """Without the notes that are about the comments themselves."""
    notes = (note for note in fixed.notes if "speaks of apex" not in note.message)
    return sorted(finding.code for finding in (*fixed.remaining, *notes))


def _assert_same_code(plain, respelled, variant, new_names):
    """The two differ only in the new names, and in the names that the fixes chose."""
    old_names = {new: old for old, new in new_names.items()}
    ours, theirs = (re.findall(r"\w+|.|\n", ast.unparse(ast.parse(t))) for t in (plain, respelled))
    restored = [old_names.get(word, word) for word in theirs]
    chosen = _stored(respelled) - _stored(variant)
    for index, own in enumerate(ours[: len(theirs)]):
        if theirs[index] in chosen:  # A fix takes a name that is free, so `j` may become `i`.
            restored[index] = own
    assert "".join(restored) == "".join(ours)


def _stored(text):
    """The names of all variables, parameters and attributes that are assigned."""
    nodes = list(ast.walk(ast.parse(text)))
    stored = (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store))
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in stored}
    return names | {node.arg for node in nodes if isinstance(node, ast.arg)}
