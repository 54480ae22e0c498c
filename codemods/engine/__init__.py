"""Settings, discovery, running the rules, and applying their fixes."""
