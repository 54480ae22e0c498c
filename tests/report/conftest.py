from tests.command import folder  # noqa: F401
