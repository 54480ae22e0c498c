"""apex in notebooks: what cannot be read or shown to run in order stays on the shim."""

import json

import pytest

from tests.files.test_notebooks import notebook

IMPORTS = "import torch\nfrom apex import amp"
SETUP = """model = torch.nn.Linear(4, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
model, opt = amp.initialize(model, opt, opt_level="O1")"""
LOOP = """for x in torch.ones(3, 2, 4):
    out = model(x)
    with amp.scale_loss(out.float().mean(), opt) as scaled:
        scaled.backward()
    opt.step()
    opt.zero_grad()"""
SCRIPT = f"{IMPORTS}\n{SETUP}\n{LOOP}\n"
SHIM = "import torch\nfrom amp_shim import amp"


def migrated(folder, *cells, name="a.ipynb", **options):
    folder.write({name: notebook(*cells, **options)})
    result = folder.run("--device-type", "cpu", ".")
    assert (result.exit_code, result.stderr) == (0, ""), result.stdout
    return ["".join(cell["source"]) for cell in json.loads(folder.read(name))["cells"][1:]]


@pytest.mark.parametrize(
    "cell",
    ["!nvidia-smi\n%cd {folder}", "data = %time load()", " data = []", "%%bash\necho amp model"],
)
def test_commands_that_use_nothing_of_amp_allow_the_native_form(folder, cell):
    imports, same, _, loop = migrated(folder, IMPORTS, cell, SETUP, LOOP)
    assert (imports, same) == ("import torch", cell)
    assert "scaler.step(opt)" in loop


@pytest.mark.parametrize(
    "cell",
    [
        f"%%wandb\n{LOOP}",
        f"%%timeit\n{LOOP}",
        "%%unknown\nnot Python: amp.scale_loss",
        "%memit train(amp)",
        "state = %time amp.state_dict()",
        "!echo {amp.state_dict()}",
        "%run other.ipynb",
        "%run -i other.py",
    ],
)
def test_code_that_may_use_amp_unseen_keeps_it(folder, cell):
    assert migrated(folder, IMPORTS, SETUP, LOOP, cell) == [SHIM, SETUP, LOOP, cell]


@pytest.mark.parametrize("user", ["%run setup.ipynb", "import import_ipynb\nfrom setup import *"])
def test_an_import_that_another_notebook_may_use_stays(folder, user):
    folder.write({"train.ipynb": notebook(user, SETUP, LOOP)})
    assert migrated(folder, IMPORTS, name="setup.ipynb") == [SHIM]


def test_a_script_keeps_the_names_that_a_notebook_takes_from_it(folder):
    folder.write({"setup_env.py": IMPORTS})
    migrated(folder, "%run setup_env.py", SETUP, LOOP)
    assert folder.read("setup_env.py") == SHIM


def test_a_script_that_a_notebook_only_starts_goes_native(folder):
    folder.write({"train.py": SCRIPT})
    migrated(folder, "%run train.py --epochs 3")
    assert "scaler.step(opt)" in folder.read("train.py")


def test_a_loop_above_its_initialize_goes_to_the_shim(folder):
    assert migrated(folder, IMPORTS, LOOP, SETUP, counts=[1, 3, 2]) == [SHIM, LOOP, SETUP]


def test_a_written_script_is_migrated_as_the_file_would_be(folder):
    folder.write({"a.ipynb": notebook(f"%%writefile train.py\n{SCRIPT}")})
    assert folder.run("check").stdout.startswith("a.ipynb:cell 2:3:1: APEX001")
    folder.write({"copy/train.py": SCRIPT})
    cells = migrated(folder, f"%%writefile train.py\n{SCRIPT}", "!python train.py")
    assert "scaler.step(opt)" in cells[0]
    assert cells == [f"%%writefile train.py\n{folder.read('copy/train.py')}", "!python train.py"]


def test_a_notebook_and_the_module_that_it_writes_change_together(folder):
    body = LOOP.replace("\n", "\n    ")
    module = f"%%writefile loop.py\n{IMPORTS}\ndef train(model, opt):\n    {body}\n"
    cells = migrated(folder, module, IMPORTS, SETUP, "from loop import train\ntrain(model, opt)")
    assert "def train(model, opt, scaler" in cells[0]
    assert "train(model, opt, scaler" in cells[3]


def test_the_commands_of_an_import_guard_are_never_lost(folder):
    guard = "try:\n    import apex\nexcept ImportError:\n    !pip install ./apex\n    !unzip a.zip"
    folder.write({"a.ipynb": notebook(guard, IMPORTS, SETUP, LOOP)})
    folder.run(".")
    assert "    !unzip a.zip" in folder.read("a.ipynb")


def test_a_guard_that_only_installs_apex_goes(folder):
    steps = [
        "!git clone example.org/apex",
        "%cd apex",
        "!pip install -v ./",
        "%cd ..",
        "import apex",
    ]
    guard = "\n    ".join(["try:\n    import apex\nexcept ImportError:", *steps])
    assert migrated(folder, guard, IMPORTS, SETUP, LOOP)[:2] == ["", "import torch"]


def test_a_cell_under_an_unknown_magic_never_goes_native(folder):
    cells = SETUP.replace("amp.", "apex.amp."), f"%%memit\n{LOOP}".replace("amp.", "apex.amp.")
    folder.write({"a.ipynb": notebook("import torch, apex", *cells)})
    assert "how %%memit runs it is unknown" in folder.run(".").stdout
    assert "scaler" not in folder.read("a.ipynb")


def test_a_loop_above_its_initialize_goes_to_the_shim_without_execution_counts(folder):
    objects, _, initialize = SETUP.rpartition("\n")
    cells = [objects, LOOP, initialize]
    assert migrated(folder, IMPORTS, *cells) == [SHIM, *cells]


def test_the_case_of_a_suffix_does_not_matter(folder):
    folder.write({"B.PY": SCRIPT})
    assert migrated(folder, IMPORTS, SETUP, LOOP, name="A.IPYNB")[0] == "import torch"
    assert "scaler.step(opt)" in folder.read("B.PY")
