"""Makes verify's runs in forks of this process, which has already paid for importing torch."""

import importlib
import os
import runpy
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import amp_shim
from amp_shim.recording import coverage as tracing
from amp_shim.recording import hooks
from codemods.verify import coverage, verdict
from codemods.verify.records import Reader


def verify(before, after, argv=(), steps=8, seed=0, adds_amp=False, **options):
    """Compare two projects, each a dict of file contents with a train.py among them."""
    importlib.import_module("torch._dynamo")  # Optimizers load it on first use.
    texts = {name: (before.get(name), after.get(name)) for name in {*before, *after}}
    versions = verdict.Versions(
        before,
        after,
        repaired=lambda: before,
        may_add_amp=lambda run: adds_amp,
        coverage=lambda _, *runs: coverage.measure(texts, argv, *runs),
        **options,
    )
    return verdict.verify(lambda variant: record(variant, argv, steps, seed), versions)


def record(variant, argv, steps, seed):
    with tempfile.TemporaryDirectory() as name:
        project, records, log = (Path(name, part) for part in ("project", "records", "log"))
        records.mkdir()
        for path, text in variant.changes.items():
            (project / path).parent.mkdir(parents=True, exist_ok=True)
            (project / path).write_bytes(text)
        settings = {**vars(variant), "folder": str(records), "steps": steps, "seed": seed}
        settings |= {"project": str(project), "mirror": None, "changed": list(variant.changes)}
        if not (pid := os.fork()):
            become_script(project, argv, settings, log)
        reader = Reader(records, project)
        while True:
            ended, status = os.waitpid(pid, os.WNOHANG)
            reader.read()
            if ended:
                reader.run.status = os.waitstatus_to_exitcode(status)
                break
            if any(reader.stopped.values()):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                break
            time.sleep(0.01)
        reader.run.output = log.read_text()
        return reader.run


def become_script(project, argv, settings, log):
    status = 1
    try:
        signal.alarm(120)
        sys.stdout = sys.stderr = log.open("w", buffering=1)
        os.chdir(project)
        sys.argv = ["train.py", *argv]
        sys.path.insert(0, str(project))
        amp_shim.reset()
        amp_shim.install()
        hooks.install(settings)
        tracing.install(settings)
        runpy.run_path("train.py", run_name="__main__")
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
