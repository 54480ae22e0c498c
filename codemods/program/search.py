"""Text searches, which only pick the files to parse."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

#: A regular expression to search a file's text for, or a test of that text.
Trigger: TypeAlias = str | Callable[[str], bool]


@cache
def as_test(trigger: Trigger) -> Callable[[str], object]:
    if callable(trigger):
        return trigger
    return (lambda text: trigger in text) if trigger.isidentifier() else re.compile(trigger).search
