"""The exact code that the migration writes, what it reports, and what it leaves alone."""

import pytest

from tests.migration import training

BEFORE = """\
import torch


def train(args, model, loader):
    optimizer = torch.optim.AdamW(model.parameters())
    # Before DataParallel.
    if args.fp16:
        try:
            from apex import amp
        except ImportError:
            raise ImportError("fp16 needs apex")
        model, optimizer = amp.initialize(model, optimizer, opt_level=args.level)

    for step, batch in enumerate(loader):
        batch = batch.to(args.device)
        loss = model(batch)  # the model returns its loss
        loss = loss / args.window

        if args.fp16:
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
        else:
            loss.backward()
        if (step + 1) % args.window == 0:
            if args.fp16:
                torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
            else:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            model.zero_grad()
    with torch.no_grad():
        return model(args.held_out)
"""
AFTER = """\
import torch


def train(args, model, loader):
    optimizer = torch.optim.AdamW(model.parameters())
    # Before DataParallel.
    if args.fp16:
        assert args.level in ("O0", "O1"), "torch.amp runs at O1, or at O0 for float32"
    scaler = torch.amp.GradScaler("cuda", enabled=bool(args.fp16) and args.level != "O0")

    for step, batch in enumerate(loader):
        batch = batch.to(args.device)
        with torch.autocast("cuda", enabled=scaler.is_enabled()):
            loss = model(batch)  # the model returns its loss
            loss = loss / args.window

        scaler.scale(loss).backward()
        if (step + 1) % args.window == 0:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
    with torch.no_grad():
        with torch.autocast("cuda", enabled=scaler.is_enabled()):
            return model(args.held_out)
"""
TWO_FILES = {
    "main.py": """\
import torch
from apex import amp
from loop import epoch

def main(model, data):
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()))
    epoch(model, optimizer, data)
""",
    "loop.py": """\
from apex import amp

def epoch(model, optimizer, data):
    for x in data:
        optimizer.zero_grad()
        with amp.scale_loss(model(x), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
""",
}


def migrated(tmp_path, code, **options):
    fixed = training.migrate(tmp_path, {"train.py": code}, **{"opt_level": "O1", **options})
    return fixed.files["train.py"], fixed


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_a_typical_script(tmp_path, newline):
    code, _ = migrated(tmp_path, BEFORE.replace("\n", newline))
    assert code == AFTER.replace("\n", newline)


def test_a_change_in_behaviour_is_reported_at_its_line(tmp_path):
    code, fixed = migrated(tmp_path, BEFORE.replace("args.level", "args.level, loss_scale=128"))
    assert "init_scale=128.0, growth_interval=2**31 - 1" in code
    assert [note.code for note in fixed.notes] == ["APEX003"]
    training.assert_notes(fixed, {"APEX003": "static loss scale"})


def test_a_plain_loop_at_o1_gets_no_note(tmp_path):
    assert migrated(tmp_path, BEFORE.replace("args.level", '"O1"'))[1].notes == []


def test_an_old_torch_gets_the_old_spelling(tmp_path):
    code, _ = migrated(tmp_path, BEFORE, target_torch=(1, 13))
    assert "scaler = torch.cuda.amp.GradScaler(enabled=bool(args.fp16)" in code
    assert "with torch.cuda.amp.autocast(enabled=scaler.is_enabled()):" in code


def test_an_old_torch_is_warned_that_the_shim_needs_a_newer_one(tmp_path):
    static = BEFORE.replace("opt_level=args.level", "opt_level='O3'")
    _, result = migrated(tmp_path, static, opt_level=None, target_torch=(1, 13))
    assert "needs torch 2.4" in training.messages(result, "APEX003")


def test_every_obstacle_is_named_at_its_line_and_again_on_a_later_run(tmp_path):
    code = BEFORE.replace("args.level", '"O2"').replace(
        "scaled_loss.backward()", "scaled_loss.backward()\n                optimizer.synchronize()"
    )
    code += "    print(optimizer._amp_stash)\n"
    for _ in range(2):
        code, fixed = migrated(tmp_path, code, opt_level=None)
        reasons = [note for note in fixed.notes if note.code == "APEX002"]
        lines = [code.splitlines()[reason.line - 1] for reason in reasons]
        for word, line, reason in zip(
            ("O2", "synchronize", "_amp_stash"), lines, reasons, strict=True
        ):
            assert word in line
            assert "to go native, " in reason.message


def test_a_file_on_the_shim_names_the_others_that_must_go_native_with_it(tmp_path):
    shimmed = training.migrate(tmp_path, TWO_FILES, to="shim").files
    fixed = training.migrate(tmp_path, shimmed, targets=["main.py"])
    assert "together with loop.py" in training.messages(fixed, "APEX002")


def test_a_file_that_never_imported_apex_says_why_it_changes(tmp_path):
    files = {
        **TWO_FILES,
        "net.py": "import torch\ndef gram(a):\n    return torch.einsum('ij,ik', a, a)\n",
    }
    files["loop.py"] = "from net import gram\n" + files["loop.py"].replace(
        "model(x)", "gram(model(x))"
    )
    purposes = training.migrate(tmp_path, files).purposes
    assert list(purposes) == ["net.py"]
    assert "einsum" in purposes["net.py"]


def test_code_for_the_cpu_says_that_it_casts_nothing_on_a_gpu(tmp_path):
    code, fixed = migrated(tmp_path, BEFORE.replace("args.device", '"cuda"'), device_type="cpu")
    assert 'torch.autocast("cpu", dtype=torch.float16' in code
    assert "trains in float32 on a GPU" in training.messages(fixed, "APEX003")
    assert migrated(tmp_path, BEFORE, device_type="cpu")[1].notes == []


@pytest.mark.parametrize("to", ["native", "shim"])
@pytest.mark.parametrize("name", TWO_FILES)
def test_half_of_a_group_is_never_converted(tmp_path, name, to):
    fixed = training.migrate(tmp_path, TWO_FILES, targets=[name], to=to)
    [other] = TWO_FILES.keys() - {name}
    assert fixed.files == TWO_FILES
    assert f"together with {other}" in training.messages(fixed, "APEX001")


def test_each_script_is_decided_on_its_own(tmp_path):
    serve = "from apex import amp\nhandle = amp.init()\n"
    files = training.migrate(tmp_path, {**TWO_FILES, "serve.py": serve}).files
    assert files["serve.py"] == serve.replace("apex", "amp_shim")
    assert "amp_shim" not in files["main.py"] + files["loop.py"]


def test_a_hook_that_only_a_registry_loads_keeps_its_package_on_the_shim(tmp_path):
    files = {f"pkg/{name}": text for name, text in TWO_FILES.items()}
    files["pkg/__init__.py"] = ""
    files["pkg/hook.py"] = "from apex import amp\n\ndef save():\n    return amp.state_dict()\n"
    migrated = training.migrate(tmp_path, files).files
    assert all("amp_shim" in text for text in migrated.values() if text)


def test_a_file_that_does_not_parse_keeps_its_program_off_the_native_form(tmp_path):
    files = {**TWO_FILES, "clip.py": "print 'clipping', p.grad\n"}
    files["loop.py"] = "import clip\n" + files["loop.py"]
    fixed = training.migrate(tmp_path, files, targets=list(TWO_FILES))
    assert "clip.py" in training.messages(fixed, "APEX002")


def test_a_loop_above_its_initialize_stays_on_the_shim(tmp_path):
    loop = TWO_FILES["loop.py"] + "epoch(model, optimizer, data)\n"
    _, fixed = migrated(tmp_path, loop + "model, optimizer = amp.initialize(model, optimizer)\n")
    assert "no `initialize` is seen to run before" in training.messages(fixed, "APEX002")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from apex import amp as a\na.init()\n", "from amp_shim import amp as a\na.init()\n"),
        ("import apex.amp as amp\namp.init()\n", "import amp_shim as amp\namp.init()\n"),
        ("import apex\napex.amp.init()\n", "import amp_shim as apex\napex.amp.init()\n"),
        ("import apex.amp\napex.amp.init()\n", "import amp_shim as apex\napex.amp.init()\n"),
        (
            "import apex.amp._amp_state\napex.amp._amp_state.handle\n",
            "import amp_shim as apex\napex.amp._amp_state.handle\n",
        ),
        (
            "import apex.amp\napex.amp.init()\napex.pyprof.go()\n",
            "import amp_shim\nimport apex\namp_shim.amp.init()\napex.pyprof.go()\n",
        ),
        ("from apex.amp import init\ninit()\n", "from amp_shim.amp import init\ninit()\n"),
        (
            "from apex.amp._amp_state import _amp_state\n_amp_state.handle\n",
            "from amp_shim.amp import _amp_state\n_amp_state.handle\n",
        ),
        (
            "import apex\napex.amp.init()\napex.pyprof.go()\n",
            "import amp_shim\nimport apex\namp_shim.amp.init()\napex.pyprof.go()\n",
        ),
        (
            "try:\n    import amp_C\n    from apex import amp\n"
            "except ImportError:\n    amp = amp_C = None\namp.init(amp_C)\n",
            "from amp_shim import amp\ntry:\n    import amp_C\n"
            "except ImportError:\n    amp_C = None\namp.init(amp_C)\n",
        ),
    ],
)
def test_import_swap(tmp_path, before, after):
    assert migrated(tmp_path, before)[0] == after
    assert migrated(tmp_path, after)[0] == after


@pytest.mark.parametrize("line", ["import amp_shim", "import amp_shim.parallel"])
def test_an_import_of_the_shim_stays_for_its_other_modules(tmp_path, line):
    code = f"{line}\nmodel = amp_shim.parallel.convert_syncbn_model(model)\n"
    assert migrated(tmp_path, code)[0] == code


def test_an_unused_import_does_not_move_to_the_shim(tmp_path):
    guard = "try:\n    from {0} import amp\n{1}except ImportError:\n    pass\namp.init()\n"
    code, _ = migrated(tmp_path, guard.format("apex", "    from apex.amp import _amp_state\n"))
    assert code == guard.format("amp_shim", "")


def test_a_flag_that_many_classes_copy_from_each_other_is_followed_once(tmp_path):
    copies = "".join(f"def copy{i}(a, b):\n    a.on = b.on\n" for i in range(30))
    code, _ = migrated(
        tmp_path, BEFORE.replace("(step + 1) % args.window == 0", "args.on") + copies
    )
    assert "scaler.step(optimizer)" in code


def test_a_backward_pass_in_a_library_needs_the_launcher(tmp_path):
    code = "from apex import amp\nimport lib\nlib.fit(*amp.initialize(model, optimizer))\n"
    _, result = migrated(tmp_path, code)
    assert "python -m amp_shim" in training.messages(result, "APEX001")


def test_an_internal_that_the_shim_lacks_needs_a_person(tmp_path):
    _, result = migrated(tmp_path, "from apex.amp.scaler import LossScaler\nLossScaler(8)\n")
    assert "scaler.LossScaler" in training.messages(result, "APEX001")


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": "from mxnet.contrib import amp\nwith amp.scale_loss(loss, trainer) as s: pass\n"},
        {"a.py": "from torch.cuda import amp\n# from apex import amp\namp.initialize(m, o)\n"},
        {"a.py": "from apex import amp\namp.initialize(1)\n", "apex.py": "import math as amp\n"},
        {"apex/amp/__init__.py": "", "apex/parallel/ddp.py": "from apex import amp\namp.init()\n"},
    ],
    ids=["MXNet", "torch", "own module", "vendored"],
)
def test_what_is_not_apex_is_left_alone(tmp_path, files):
    files = {**files, "b.py": ""}
    assert (
        training.migrate(tmp_path, files, targets=["b.py", *files.keys() & {"a.py"}]).files == files
    )
