"""Decide how each use of apex's amp is replaced, and plan the edits."""

from __future__ import annotations

from codemods.analysis.project import Project
from codemods.model import Finding, Options


def plan(project: Project, options: Options) -> list[Finding]:
    return []
