"""Activates the launcher as an interpreter starts, then runs the next ``sitecustomize``.

Every Python that a launched program starts runs this file, whatever its version and whether or
not it has torch. So it keeps to old syntax, and loads its modules without importing amp_shim.
"""

import os
import sys

# Each imports only those before it.
_MODULES = ("finder", "local_rank", "startup")


def _install(folder):  # type: ignore[no-untyped-def]
    from importlib import machinery, util

    for short_name in _MODULES:
        name = "amp_shim.launcher." + short_name
        path = os.path.join(os.path.dirname(folder), short_name + ".py")
        loader = machinery.SourceFileLoader(name, path)
        module = util.module_from_spec(util.spec_from_loader(name, loader))  # type: ignore[arg-type]
        sys.modules[name] = module
        loader.exec_module(module)
    module.activate()


def _run_next(folder):  # type: ignore[no-untyped-def]
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = ours


if __name__ == "sitecustomize":
    _folder = os.path.dirname(os.path.abspath(__file__))
    if sys.version_info >= (3, 10):  # noqa: UP036
        _install(_folder)  # type: ignore[no-untyped-call]
    _run_next(_folder)  # type: ignore[no-untyped-call]
