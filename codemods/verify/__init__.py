"""``amp-migrate verify``: runs a command before and after a change, and compares the training.

This is the only part that runs user code. docs/verify.md states the method.
"""
