"""`--cpu` cannot be undone, so each test of it gets a process."""

import functools
import importlib
import multiprocessing
import traceback

import pytest
import torch

import amp_shim.cpu

# On a CUDA build, a plain fork of a process that has run a backward pass cannot run one itself.
multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])


def _child(function, arguments, pipe):
    try:
        torch.set_num_threads(1)  # The parent's pool of threads does not survive a fork.
        amp_shim.cpu.install()
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def on_cpu(function, *arguments, start="forkserver"):
    """What a function returns under `--cpu`."""
    context = multiprocessing.get_context(start)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(function, arguments, sender))
    process.start()
    sender.close()
    result, failure = receiver.recv()
    process.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return result


def _run_test(module, name, parameters):
    getattr(importlib.import_module(module), name).__wrapped__(**parameters)


def under_cpu(test):
    """Makes a test run under `--cpu`."""

    @functools.wraps(test)
    def forked(**parameters):
        on_cpu(_run_test, test.__module__, test.__name__, parameters)

    return forked
