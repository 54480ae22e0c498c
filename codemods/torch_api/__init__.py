"""Tables of what torch and its neighbours do. They hold facts, and no analysis."""
