"""Carry out edits with libcst. Importing this package is slow, so ``check`` never does."""

from codemods.rewrite.splice import apply

__all__ = ["apply"]
