"""Recursion does not go back to the system for memory again and again."""

import pytest

from codemods import heap

resource = pytest.importorskip("resource")


def test_recursion_on_a_roomy_stack_touches_its_pages_once():
    rounds, faults = 1000, []

    def descend(depth):
        return depth and descend(depth - 1)

    def recurse():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(rounds):
            descend(500)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

    heap.on_a_roomy_stack(recurse)
    assert faults[0] < rounds
