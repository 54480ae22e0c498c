"""Runs a command on the user's files, with some of them replaced, and discards what it writes.

``view`` is the interface. It starts ``supervisor``, which puts the command under ``overlay``, or
where the system allows no mounts, under ``landlock`` in a mirror made by ``links``.
"""
