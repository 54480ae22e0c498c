"""Tables of what torch and its neighbours do. They hold facts, and no analysis."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())
