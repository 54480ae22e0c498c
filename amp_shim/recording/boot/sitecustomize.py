"""Runs ``startup.py`` as an interpreter starts, then the next ``sitecustomize``.

Every Python that the command starts runs this file, so it keeps to old syntax.
"""

import os
import runpy
import sys

if __name__ == "sitecustomize":
    _folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
    if sys.version_info >= (3, 10) and "AMP_SHIM_RECORD" in os.environ:
        runpy.run_path(os.path.join(os.path.dirname(_folder), "startup.py"))["start"]()
    _ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = _ours
