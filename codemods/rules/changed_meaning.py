"""A rewrite changed what this line means, in a way that you should know about.

For example: evaluation that apex cast now runs in fp32, O2 has become autocast, or a flag that
recorded whether apex was installed is now always true. This is a note, and does not affect the
exit status.
"""

CODE = "APEX003"
