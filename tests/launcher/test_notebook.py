"""``amp_shim.install()`` in a real IPython kernel."""

import sys

import pytest
from jupyter_client import KernelManager

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs bash and IPC sockets")


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs a cell, and returns what it printed and the name of its error."""
    folder = tmp_path_factory.mktemp("nb")
    manager = KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder)
    client = manager.client()
    client.start_channels()

    def run(code):
        output = []

        def collect(message):
            output.append(message["content"].get("text") or message["content"].get("ename", ""))

        client.execute_interactive(code, output_hook=collect, timeout=300)
        return "".join(output)

    try:
        client.wait_for_ready(timeout=300)
        assert run("import sys, torch, amp_shim\namp_shim.install()\namp_shim.install()") == ""
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_apex_is_the_shim(cell):
    assert cell("from apex import amp\nprint(amp.__name__)") == "amp_shim.amp\n"


def test_shell_children_have_apex(cell):
    cell("%%writefile probe.py\nimport apex; print('amp_shim' in apex.__file__)")
    assert cell("!{sys.executable} probe.py").strip() == "True"
    assert cell("!bash -c '{sys.executable} probe.py'").strip() == "True"


def test_a_failed_cell_gets_its_note_once(cell):
    output = cell("import amp_C")
    assert "ModuleNotFoundError" in output
    assert output.count("See APEX005.") == 1
    assert cell("print(1)") == "1\n"
    assert cell("1 / 0") == "ZeroDivisionError"


def test_a_script_under_the_run_magic_gets_its_note(cell):
    cell("%%writefile old.py\nimport torch\ntorch.rfft")
    assert cell("%run old.py").endswith("old.py\n")


def test_out_of_memory_note_leaves_the_model_alone(cell):
    cell("""
amp_shim.reset()
class Greedy(torch.nn.Linear):
    calls = 0
    def forward(self, x):
        self.calls += 1
        return super().forward(x).repeat(2**55, 1)
model = Greedy(2, 2)""")
    output = cell("model(torch.ones(2, 2))")
    assert "amp_shim: out of memory on cpu in the forward pass of step 1." in output
    assert "the rest (activations)" in output
    assert cell("print(model.calls)") == "1\n"
