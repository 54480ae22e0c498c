"""The way out of planning a native rewrite."""

from __future__ import annotations

import ast


class Obstacle(Exception):
    """The code at ``node`` keeps us from showing that the native form would train the same."""

    def __init__(self, node: ast.AST, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}; to go native, {remedy}" if remedy else reason)
        self.node, self.reason = node, reason
