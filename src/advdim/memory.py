"""The memory that this process may still take, inside a container's limit too."""

from pathlib import Path

import psutil

# For each version of Linux's control groups: the folder, the limit, the usage, and the line of memory.stat
# that counts file cache, which is given back on demand.
CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def available(root: Path = Path("/")) -> int:
    """Bytes. psutil alone reports the host's, whatever limit Docker, Kubernetes or Slurm has set."""
    least, membership = psutil.virtual_memory().available, root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        folder, limit, usage, cache = CGROUP_V1 if controllers else CGROUP_V2
        inner = Path(group.lstrip("/"))
        for part in (inner, *inner.parents):  # a limit on any group above holds too
            here = root / "sys/fs/cgroup" / folder / part
            if (here / limit).exists() and (most := (here / limit).read_text().strip()).isdecimal():
                stat = (here / "memory.stat").read_text().split() if (here / "memory.stat").exists() else []
                cached = int(stat[stat.index(cache) + 1]) if cache in stat else 0
                least = min(least, int(most) - int((here / usage).read_text()) + cached)
    return max(0, least)
