"""APEX004 and APEX005: what becomes of each way to import the rest of apex."""

import pytest

from tests.rules.projects import assert_marked, assert_rewritten, migrate

CODES = ("APEX004", "APEX005")

#: Before, after, and the codes of the notes.
REWRITTEN = {
    "layout of the import": (
        """
        from apex.optimizers import (
            FusedLAMB,  # large batches
            FusedNovoGrad as Novo,
        )
        FusedLAMB(p), Novo(p)
        """,
        """
        from amp_shim.optimizers import (
            FusedLAMB,  # large batches
            FusedNovoGrad as Novo,
        )
        FusedLAMB(p), Novo(p)
        """,
        ["APEX002"],
    ),
    "one name to torch and one to the shim": (
        "from apex.optimizers import FusedAdam, FusedLAMB\nFusedAdam(p, 0.1), FusedLAMB(p)\n",
        """
        import torch
        from amp_shim.optimizers import FusedLAMB
        torch.optim.AdamW(p, 0.1, weight_decay=0.0), FusedLAMB(p)
        """,
        ["APEX002", "APEX003"],
    ),
    "DDP keeps its name": (
        "from apex.parallel import DistributedDataParallel as DDP\nDDP(net)\n",
        """
        from torch.nn.parallel import DistributedDataParallel as DDP
        DDP(net, broadcast_buffers=False, find_unused_parameters=True)
        """,
        [],
    ),
    "through the package": (
        "import os, apex\napex.parallel.LARC.LARC(o), apex.fp16_utils.tofp16()\n",
        """
        import os
        import amp_shim.fp16_utils
        import amp_shim.parallel.LARC
        amp_shim.parallel.LARC.LARC(o), amp_shim.fp16_utils.tofp16()
        """,
        ["APEX002"],
    ),
    "the package as a flag": (
        """
        try:
            import apex
        except ImportError:
            apex = None
        if apex is not None:
            apex.parallel.convert_syncbn_model(net)
        """,
        """
        try:
            import amp_shim.parallel
            import amp_shim as apex
        except ImportError:
            apex = None
        if apex is not None:
            apex.parallel.convert_syncbn_model(net)
        """,
        ["APEX002", "APEX003"],
    ),
    "the package as a global": (
        """
        def setup():
            global apex
            import apex
        def wrap(net):
            return apex.parallel.SyncBatchNorm(3)
        """,
        """
        def setup():
            global apex
            import amp_shim.parallel
            import amp_shim as apex
        def wrap(net):
            return apex.parallel.SyncBatchNorm(3)
        """,
        ["APEX002"],
    ),
    "a guard that raises, a star and unused names": (
        """
        try:
            from apex.fp16_utils import *
            from apex import optimizers
            from apex.multi_tensor_apply import multi_tensor_applier
        except ImportError:
            raise ImportError("get apex")
        to_python_float(x)
        """,
        "from amp_shim.fp16_utils import *\nto_python_float(x)\n",
        ["APEX002"],
    ),
    "a guard with nothing left to try": (
        """
        import os
        try:
            from apex.parallel import DistributedDataParallel as DDP
        except ImportError:
            DDP = None
        """,
        "import os\n",
        [],
    ),
    "a fallback for a removed part": (
        """
        try:
            from apex.parallel import SyncBatchNorm as Norm
        except ImportError:
            from torch.nn import BatchNorm2d as Norm
        Norm(3)
        """,
        """
        try:
            from amp_shim.parallel import SyncBatchNorm as Norm
        except ImportError:
            from torch.nn import BatchNorm2d as Norm
        Norm(3)
        """,
        ["APEX002", "APEX003"],
    ),
    "a name that is looked up by a string": (
        "from apex.optimizers import FusedAdam\nglobals()[kind](p)\n",
        "from amp_shim.optimizers import FusedAdam\nglobals()[kind](p)\n",
        ["APEX002"],
    ),
    "a name that another file takes": (
        {"a.py": "from apex.optimizers import FusedAdam\n", "b.py": "from a import *\nFusedAdam\n"},
        "from amp_shim.optimizers import FusedAdam\n",
        ["APEX002"],
    ),
}

UNCHANGED = {
    "a fallback for a part that apex still has": """
        try:
            from apex.normalization import FusedLayerNorm as Norm
        except ImportError:
            from torch.nn import LayerNorm as Norm
        Norm(3)
    """,
    "all uses inside the guard": """
        def fast(x):
            try:
                from apex.contrib import xentropy
                return xentropy.SoftmaxCrossEntropyLoss.apply(x)
            except ImportError:
                return None
    """,
    "a probe": """
        try:
            import apex
            FOUND = True
        except ImportError:
            FOUND = False
    """,
    "an optional part": """
        try:
            from apex.optimizers import FusedLAMB  # APEX004
        except ImportError:
            pass
        if large:
            FusedLAMB(p)
    """,
    "a flag that also leads to a part with no replacement": """
        try:
            from apex.parallel import SyncBatchNorm  # APEX004
            FOUND = True
        except ImportError:
            FOUND = False
        if FOUND:
            import amp_C  # APEX005
            amp_C.multi_tensor_scale(SyncBatchNorm)
    """,
    "a test of sys.modules": """
        from apex.parallel import SyncBatchNorm  # APEX004
        assert "apex" in sys.modules, SyncBatchNorm
    """,
    "a subclass that calls the kernel": """
        from apex.optimizers import FusedAdam  # APEX004
        class Mine(FusedAdam):
            def step(self):
                self.multi_tensor_adam()
    """,
    "no replacement": """
        from apex.multi_tensor_apply import multi_tensor_applier  # APEX005
        from apex.contrib.optimizers import FusedAdam  # APEX005
        from apex.parallel import Reducer  # APEX005
        multi_tensor_applier(FusedAdam(p), Reducer(net))
    """,
    "an option that the shim refuses": """
        from apex.optimizers import FusedAdam  # APEX005
        FusedAdam(p, master_weights=True)
    """,
    "the project's own apex": {
        "train.py": "from apex import parallel\nparallel.SyncBatchNorm(3)\n",
        "apex.py": "parallel = None\n",
    },
    "a copy of apex": {"apex/normalization/a.py": "from apex.parallel import LARC\nLARC\n"},
}

#: Calls that torch's class would get wrong, with the line of the project that shows it.
NOT_TORCH = [
    ("optimizers.FusedAdam(p, 0.1, False)", ""),
    ("optimizers.FusedAdam(p, bias_correction=False)", ""),
    ("optimizers.FusedAdam(p, adam_w_mode=mode)", ""),
    ("optimizers.FusedAdam(p, betas=(0, 0.9))", ""),
    ("optimizers.FusedAdam(p, **options)", ""),
    ("optimizers.FusedAdam(p)", "o.load_state_dict(saved)"),
    ("optimizers.FusedAdam(p)", "net.half()"),
    ("optimizers.FusedAdam(p)", "amp.initialize(net, o, opt_level=level)"),
    ("optimizers.FusedAdam(p)", "o.param_groups[0]['step']"),
    ("optimizers.FusedAdam(p)", "import amp_shim\nisinstance(o, amp_shim.optimizers.FusedAdam)"),
    ("optimizers.FusedSGD(p, 0.1, momentum=0.9)", ""),
    ("normalization.FusedLayerNorm(3)", "isinstance(layer, nn.LayerNorm)"),
    ("normalization.FusedLayerNorm(3, 1e-5, True, False)", ""),
    ("normalization.FusedRMSNorm(3)", ""),
    ("parallel.DistributedDataParallel(net, delay_allreduce=True)", ""),
    ("parallel.DistributedDataParallel(net)", "net.disable_allreduce()"),
    ("parallel.convert_syncbn_model(net)", ""),
]


@pytest.mark.parametrize("name", REWRITTEN)
def test_rewritten(tmp_path, name):
    before, after, notes = REWRITTEN[name]
    result = assert_rewritten(tmp_path, before, after, CODES)
    assert sorted(note.code for note in result.notes) == notes
    assert result.remaining == []


@pytest.mark.parametrize("name", UNCHANGED)
def test_unchanged(tmp_path, name):
    assert_marked(tmp_path, UNCHANGED[name], CODES)
    assert_rewritten(tmp_path, UNCHANGED[name], None, CODES)


@pytest.mark.parametrize(("call", "elsewhere"), NOT_TORCH)
def test_the_shim_where_torch_differs(tmp_path, call, elsewhere):
    files = {"a.py": f"import apex\napex.{call}\n", "b.py": elsewhere}
    expected = f"import amp_shim.{call.partition('.')[0]}\namp_shim.{call}\n"
    assert_rewritten(tmp_path, files, expected, CODES)


def test_to_shim_never_chooses_torch(tmp_path):
    before = "from apex.normalization import FusedLayerNorm\nFusedLayerNorm(3)\n"
    assert_rewritten(tmp_path, before, before.replace("apex", "amp_shim"), CODES, to="shim")


def test_a_target_too_old_for_the_shim(tmp_path):
    shipped = "from apex.optimizers import FusedLAMB\nFusedLAMB(p)\n"
    [left] = assert_rewritten(tmp_path, shipped, None, CODES, target_torch=(1, 13)).remaining
    removed = "from apex.parallel import SyncBatchNorm\nSyncBatchNorm(3)\n"
    [note] = migrate(tmp_path, removed, CODES, target_torch=(1, 13))[1].notes
    assert "torch 2.4" in left.message
    assert "torch 2.4" in note.message
