"""Who may import whom."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

#: A part of `codemods` imports only itself and the parts on the lines below its own.
LAYERS = [
    {"cli"},
    {"report", "verify"},
    {"engine"},
    {"rules", "rewrite"},
    {"migration"},
    {"views", "training"},
    {"program"},
    {"files", "torch_api"},
    {"findings"},
    {"edits"},
]
HEIGHT = {part: -index for index, layer in enumerate(LAYERS) for part in layer}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


#: It is copied into users' projects as text.
ADDED = ROOT / "codemods" / "migration" / "native" / "added" / "mixed_precision.py"
FILES = {
    module_name(path): path
    for package in ("amp_shim", "codemods")
    for path in sorted((ROOT / package).rglob("*.py"))
    if path != ADDED
}


def imports(name):
    """Every module that a module imports: also in a function, by name, or only for its types."""
    path = FILES[name]
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom(module, names, level):
                base = module_name(path.parents[level - 1] / "__init__") if level else None
                origin = ".".join(filter(None, [base, module]))
                members = (f"{origin}.{alias.name}" for alias in names)
                yield from (member if member in FILES else origin for member in members)
            case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(target)]):
                yield target


EDGES = {(name, target) for name in FILES for target in imports(name)}


def inside(name, package):
    return f"{name}.".startswith(f"{package}.")


def importers(target, within):
    return {a for a, b in EDGES if inside(a, within) and inside(b, target)}


@pytest.mark.parametrize(
    ("package", "banned"),
    [
        ("codemods", "amp_shim"),
        ("codemods", "torch"),
        ("amp_shim", "codemods"),
        ("amp_shim", "libcst"),
    ],
)
def test_the_packages_keep_apart(package, banned):
    assert importers(banned, within=package) == set()


@pytest.mark.parametrize(
    ("library", "users"),
    [
        ("libcst", ["rewrite"]),
        ("click", ["cli", "report.text", "report.streams", "verify.command"]),
        ("pathspec", ["files.ignores"]),
    ],
)
def test_a_library_has_its_place(library, users):
    found = importers(library, within="codemods")
    assert found
    assert [n for n in found if not any(inside(n, f"codemods.{user}") for user in users)] == []


def test_the_added_module_is_never_imported():
    assert ADDED.is_file()
    assert importers(module_name(ADDED.parent / "__init__"), within="codemods") == set()


def test_every_part_has_a_layer():
    assert {name.split(".")[1] for name in FILES if name.startswith("codemods.")} == set(HEIGHT)


def test_imports_point_down():
    ours = [(a, b) for a, b in EDGES if a.startswith("codemods.") and b.startswith("codemods.")]
    parts = {(a.split(".")[1], b.split(".")[1]) for a, b in ours}
    assert [(a, b) for a, b in parts if a != b and HEIGHT[a] <= HEIGHT[b]] == []


def test_rules_never_import_each_other():
    assert importers("codemods.rules", within="codemods.rules") == set()


def test_only_the_engine_rewrites():
    users = importers("codemods.rewrite", within="codemods")
    assert {name.split(".")[1] for name in users} == {"engine", "rewrite"}


def test_no_imports_go_in_a_circle():
    # A package is left out as a target of its own modules, which import siblings through it.
    graph = {
        name: {t for t in imports(name) if t in FILES and not inside(name, t)} for name in FILES
    }
    assert set(TopologicalSorter(graph).static_order()) == set(FILES)


#: A part of `amp_shim` imports only itself and the parts after it.
RUNTIME = """__main__ launcher recording cpu contrib parallel optimizers normalization fp16_utils
multi_tensor_apply amp _api oom memory _scaling _autocast _model
_threads _process _state _policy _graph _torch _command _containers _requirements""".split()


def test_the_runtimes_imports_point_down():
    assert {name.split(".")[1] for name in FILES if name.startswith("amp_shim.")} == set(RUNTIME)
    ours = [(a, b) for a, b in EDGES if a.startswith("amp_shim.") and b.startswith("amp_shim.")]
    parts = {(a.split(".")[1], b.split(".")[1]) for a, b in ours}
    assert [(a, b) for a, b in parts if RUNTIME.index(a) > RUNTIME.index(b)] == []
