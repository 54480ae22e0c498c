"""Facts about code that already uses torch.amp, for the AMP rules.

These modules look for evidence of a mistake. Where they cannot tell, they answer in the way that
keeps a rule quiet.
"""
