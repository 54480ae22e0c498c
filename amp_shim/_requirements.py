"""Fails the import of amp_shim, with advice, unless a suitable PyTorch is installed."""

_ADVICE = (
    'Install it with `pip install "torch>=2.4"`, or pick the build for your GPU at '
    "https://pytorch.org/get-started/locally/. (`amp-migrate` works without PyTorch.)"
)

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        f"amp_shim needs PyTorch 2.4 or newer, and none is installed. {_ADVICE}", name="torch"
    ) from None

# A folder named `torch` on the path imports as a package that has no version.
_version = str(getattr(torch, "__version__", "0.0"))
if tuple(map(int, _version.split(".")[:2])) < (2, 4):
    raise ImportError(f"amp_shim needs PyTorch 2.4 or newer, but found {_version}. {_ADVICE}")
