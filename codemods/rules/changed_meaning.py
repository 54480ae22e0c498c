"""A rewrite changed what this line means, in a way that you should know about.

For example: at O2 the weights now stay in float32, two losses now share a loss scale, or a comment
still speaks of apex. This is a note, and does not affect the exit status.
"""

CODE = "APEX003"
