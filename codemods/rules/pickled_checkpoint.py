"""A bare `torch.load` reads a checkpoint that holds more than tensors and plain data.

Since torch 2.6 this stops with `Weights only load failed`, typically at the first resume, because
the checkpoint holds the script's `argparse` options or a whole model.

Save plain data, such as `vars(args)` and `model.state_dict()`. To read the checkpoints that you
already have, allow their classes by name:

```python
with torch.serialization.safe_globals([argparse.Namespace]):
    state = torch.load(path)
```

A load is reported if the program saves such an object under the same path or the same keys, or
uses what it loaded as a model or an object. There is no fix: `weights_only=False` lets the file run
any code, and only you know whether to trust it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.findings import Finding, Message, Options
from codemods.program.binding import has_splat
from codemods.program.calls import Calls
from codemods.program.module import Module
from codemods.program.origins import Instance
from codemods.program.program import Program
from codemods.program.reaching import reaching
from codemods.program.syntax import argument, is_load, last_name, parts, receiver
from codemods.program.versions import is_guarded
from codemods.torch_api import objects, removed

CODE = "TORCH004"
TRIGGERS = ("torch",)
_ALLOWANCES = ("safe_globals", "NO_WEIGHTS_ONLY")
_MODULE_METHODS = ("eval", "load_state_dict", "named_parameters", "parameters", "state_dict")


def check(module: Module, program: Program, options: Options) -> Iterator[Finding]:
    program = program.nearby
    for load in _calls(program, module, "load"):
        is_chosen = argument(load, "weights_only") or argument(load, "pickle_module", 2)
        if is_chosen or has_splat(load) or not (content := _content(program, load)):
            continue
        if not (_may_be_allowed(program, module) or is_guarded(program, load)):
            message = (
                "torch.load now defaults to weights_only=True, and refuses ",
                *content,
                "; save plain data, or allow the class with torch.serialization.safe_globals",
            )
            yield module.finding(load, CODE, message)


def _may_be_allowed(program: Program, module: Module) -> bool:
    """Whether a file allows classes, unless it is in another part of a large repository."""
    project = program.project
    own = project.folders_from(module.path.parent)[-2:-1]
    for path in (path for word in _ALLOWANCES for path in project.containing(word)):
        theirs = project.folders_from(path.parent)[-2:-1]
        if not (own and theirs) or own == theirs or path in program.paths:
            return True
    return False


def _calls(program: Program, module: Module, name: str) -> list[ast.Call]:
    calls = filter(None, map(module.call_of, module.named(name)))
    return [call for call in calls if program.qualified(call.func) == f"torch.{name}"]


def _content(program: Program, load: ast.Call) -> Message | None:
    """What shows that the file holds an object."""
    module, uses = program.module(load), _uses(program, load)
    items = [item for item in map(module.parent, uses) if isinstance(item, ast.Subscript)]
    for use in map(module.parent, (*uses, *filter(is_load, items))):
        if isinstance(use, ast.Attribute) and use.attr in _MODULE_METHODS:
            is_tested = any(last_name(module.parent(u)) in ("hasattr", "isinstance") for u in uses)
            return None if is_tested else ("the model that is used on ", module.place(use))
    for use in (use for item in items if is_load(item) for use in _uses(program, item)):
        call = program.call_around(use)
        if call and last_name(call) in ("setattr", "vars") and call.args[:1] == [use]:
            return "the object that is used on ", module.place(use)
    keys = {i.slice.value for i in items if is_load(i) and isinstance(i.slice, ast.Constant)}
    # A single key, such as "model", says too little about who wrote the file.
    files = program.mentioning("torch.save") if len(keys) > 1 else []
    saves = [save for file in {module, *files} for save in _calls(program, file, "save")]
    found = []
    for save in sorted(saves, key=lambda save: program.module(save).place(save)):
        saved = _entries(program, argument(save, "obj", 0) or save)
        has_keys = len(keys) > 1 and len(keys & saved.keys()) > len(keys) / 2
        if has_keys or _same_file(program, load, save):
            kind = next(filter(None, (_class(program, v) for v in saved.values())), None)
            found.append(kind and (f"the {kind} saved on ", program.module(save).place(save)))
    return found[0] if found and all(found) and found[0] else None


def _uses(program: Program, load: ast.expr) -> list[ast.expr]:
    """An expression, and the reads of a variable that can only hold its value."""
    module = program.module(load)
    match module.parent(load):
        case ast.Assign([ast.Name(name) as target]):
            reads = (n for n in module.named(name) if isinstance(n, ast.Name) and is_load(n))
            return [load, *(node for node in reads if _holds_only(program, node, target))]
    return [load]


def _holds_only(program: Program, read: ast.Name, target: ast.Name) -> bool:
    """Other files that are loaded into it, and None, do not count."""
    stores = reaching(program, read) if target in program.definitions(read) else []
    values = (program.assigned(store) for store in stores if store is not target)
    return target in stores and all(
        isinstance(value, ast.Constant) or last_name(value) == "load" for value in values
    )


def _same_file(program: Program, load: ast.Call, save: ast.Call) -> bool:
    read, written = _path(program, argument(load, "f", 0)), _path(program, argument(save, "f", 1))
    if not (read and written and ast.dump(read) == ast.dump(written)):
        return False
    pairs = zip(parts(read), parts(written), strict=True)
    return all(program.definitions(left) == program.definitions(right) for left, right in pairs)


def _path(program: Program, file: ast.expr | None) -> ast.expr | None:
    """The ``path`` behind ``with open(path) as file``, or behind a variable."""
    stores = reaching(program, file) if isinstance(file, ast.Name) else []
    match [program.parent(store) for store in stores]:
        case [ast.withitem(ast.Call(ast.Name("open"), [path, *_])) | ast.Assign(value=path)]:
            return path
    return file


def _entries(program: Program, saved: ast.expr) -> dict[object, ast.expr]:
    """The values of a saved dict by their keys. Any other new value is its own key."""
    found: dict[object, ast.expr] = {}
    stores = reaching(program, saved) if isinstance(saved, ast.Name) else []
    for source in [program.assigned(store) or saved for store in stores] or [saved]:
        if isinstance(source, ast.Dict):
            pairs = zip(source.keys, source.values, strict=True)
            found |= {key.value: value for key, value in pairs if isinstance(key, ast.Constant)}
        elif isinstance(source, ast.Call) and last_name(source) == "dict":
            found |= {keyword.arg: keyword.value for keyword in source.keywords}
        elif isinstance(source, ast.Call):
            found[source] = source
    return found


def _class(program: Program, value: ast.expr) -> str | None:
    """The class of a value, if the safe loader surely refuses it."""
    calls = program.cached(Calls)
    ends = [value] if isinstance(value, ast.Call) else calls.sources(value)
    kinds = [_refused(program, end) for end in ends if not isinstance(end, ast.Constant | ast.arg)]
    return kinds[0] if kinds and all(kinds) else None


def _class_of_items(program: Program, call: ast.Call) -> str | None:
    """For a list of the project's own objects, such as cached features."""
    items = program.cached(Calls).origins.items(call)
    classes = [item.cls.name for item in items if isinstance(item, Instance)]
    return classes[0] if classes and len(classes) == len(items) else None


def _refused(program: Program, origin: ast.AST, depth: int = 3) -> str | None:
    if not isinstance(origin, ast.Call):
        return None
    if last_name(origin) in objects.FLUENT_METHODS and (owner := receiver(origin)):
        return _refused(program, owner, depth)
    match program.definitions(origin.func):
        case [ast.FunctionDef()] if kind := _class_of_items(program, origin):
            return kind
        case [ast.ClassDef(name)]:
            return name
        case [ast.FunctionDef(body=[*_, ast.Return(ast.expr() as result)])] if depth:
            stores = reaching(program, result) if isinstance(result, ast.Name) else []
            values = [program.assigned(store) or store for store in stores] or [result]
            kinds = [_refused(program, value, depth - 1) for value in values]
            return kinds[0] if all(kinds) else None
    name = program.qualified(origin.func)
    if last_name(origin) == "parse_args" or name == "argparse.Namespace":
        return "argparse.Namespace"
    if name in removed.NUMPY_RESULTS:
        return "numpy value"
    is_object = name.startswith(removed.PICKLED) and last_name(origin)[:1].isupper()
    return name if is_object and last_name(origin) not in ("Parameter", "Buffer") else None
