"""The code runs on `amp_shim`, for the reason given at this line.

`amp-migrate` writes the native form only at O1, and only where training stays the same. Anywhere
else it swaps the import, and names every obstacle:

```python
from amp_shim import amp
```

The script then needs `amp-shim` installed, and trains as it did under apex. This is a note, and
does not affect the exit status. Change what it names and run `amp-migrate` again to go native.
"""

CODE = "APEX002"
