"""How much of the host's memory is free."""

import contextlib
import re
import sys
from pathlib import Path


def free_on_host() -> int | None:
    """What this process could still allocate, or None where the system does not tell us."""
    if sys.platform != "linux":
        return None
    import resource

    bounds = [_kilobytes("/proc/meminfo", "MemAvailable"), *_free_in_groups()]
    for limit, field in [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")]:
        soft, _ = resource.getrlimit(limit)
        if soft != resource.RLIM_INFINITY:
            bounds.append(soft - _kilobytes("/proc/self/status", field))
    return min(bounds)


def _kilobytes(path: str, field: str) -> int:
    return 1024 * int(re.findall(rf"^{field}:\s*(\d+) kB", Path(path).read_text(), re.M)[0])


def _free_in_groups(
    memberships: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> list[int]:
    """Under the limits of a container or a Slurm job, which the host's own figures ignore."""
    versions = [
        ("", "memory.max", "memory.current", "inactive_file"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ]
    text, bounds = memberships.read_text() if memberships.exists() else "", []
    for controller, limit, usage, cache in versions:
        for group in map(Path, re.findall(rf"^\d+:{controller}:/(.*)", text, re.M)):
            for folder in (root / controller / each for each in (group, *group.parents)):
                with contextlib.suppress(OSError, ValueError):  # No limit is set at this level.
                    free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    cached = re.findall(
                        rf"^{cache} (\d+)", (folder / "memory.stat").read_text(), re.M
                    )
                    bounds.append(free + sum(map(int, cached)))
    return bounds
