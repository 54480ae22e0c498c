"""Find in-place writes to the views that autograd refuses to update.

Each part imports only from those below it.

- ``findings`` words each fault, and ``fixes`` chooses a rewrite for it.
- ``analysis`` runs the functions that ``candidates`` picks, alone and under their callers.
- ``interpreter`` executes the user's code on abstract values.
- ``operations`` models torch and Python, from the tables of ``torch_api``.
- ``memory`` and ``state`` record who can see each write, on each path.
- ``hints``, ``grad_mode``, ``inplace_flags`` and ``guesses`` read the tree alone.
- ``values`` and ``data`` are the abstract values.
"""
