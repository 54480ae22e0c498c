"""Facts about the parts of apex other than amp, for APEX004 and APEX005."""
