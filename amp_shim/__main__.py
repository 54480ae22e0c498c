"""``python -m amp_shim``: run a program in which ``apex`` resolves to this package."""

import sys

from amp_shim.launcher.command import main

if __name__ == "__main__":
    sys.exit(main())
