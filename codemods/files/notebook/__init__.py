"""A Jupyter notebook as Python text, and the way back from that text to its JSON."""

from codemods.files.notebook.cells import Notebook, Script, file_of, is_notebook

__all__ = ["Notebook", "Script", "file_of", "is_notebook"]
