"""A Jupyter notebook as one Python text, and the way back from that text to its JSON."""

from codemods.files.notebook.cells import Notebook

__all__ = ["Notebook"]
