"""A rewrite changed what this line means, in a way that you should know about.

For example: `--opt-level` turned O2 into O1, this line is why a program gets the general form, or
a comment still speaks of apex. This is a note, and does not affect the exit status.
"""

CODE = "APEX003"
