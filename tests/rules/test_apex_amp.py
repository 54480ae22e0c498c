import pytest

from tests import harness

USE = "model = amp.initialize(model)\n"


def assert_marked(root, files):
    harness.assert_marked(root, harness.check(root, harness.unmarked(files), "APEX001"), files)


@pytest.mark.parametrize(
    "source",
    [
        f"from apex import amp  # APEX001\n{USE}",
        f"import apex.amp as amp  # APEX001\n{USE}",
        "import apex\nmodel = apex.amp.initialize(model)  # APEX001\n",
        "from apex import *\nmodel = amp.initialize(model)  # APEX001\n",
        f"import {'os, ' * 100}apex.amp as amp  # APEX001\n{USE}",
        f"import os,\\\n{' ' * 300}apex\napex.amp.initialize(model)  # APEX001\n",
        f"from mxnet.contrib import amp\n{USE}",
        "import apex\nnorm = apex.normalization.FusedLayerNorm(4)\n",
    ],
)
def test_a_file_is_reported_where_it_first_reaches_apex_amp(tmp_path, source):
    assert_marked(tmp_path, {"train.py": source})


@pytest.mark.parametrize(
    "user",
    [
        f"from compat import amp\n{USE}",
        f"from compat import *\n{USE}",
        "import compat\nmodel = compat.amp.initialize(model)\n",
    ],
)
def test_an_amp_that_is_handed_on_is_reported_at_its_import_alone(tmp_path, user):
    files = {"train.py": user, "compat.py": "from apex import amp  # APEX001\n"}
    assert_marked(tmp_path, files)
