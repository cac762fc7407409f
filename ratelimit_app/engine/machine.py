"""CPU and memory use in percent: of the container's limits where it has any, else of the host."""

import time
from contextlib import suppress
from pathlib import Path

import psutil


class Machine:
    """psutil reports the host even inside a container, so limits are read from the cgroup."""

    def __init__(self, root: Path = Path("/")) -> None:
        mount = root / "sys/fs/cgroup"
        self._groups = [mount]
        with suppress(OSError, IndexError):  # Under systemd the limits are on a group further down.
            own = (root / "proc/self/cgroup").read_text().split("0::/")[1].strip()
            self._groups[:0] = [mount / group for group in (Path(own), *Path(own).parents)]
        self._last: tuple[float, float] | None = None

    def read(self) -> dict[str, float]:
        cpu, memory = self._limited_cpu(), self._limited_memory()
        return {
            "cpu": psutil.cpu_percent() if cpu is None else cpu,
            "memory": psutil.virtual_memory().percent if memory is None else memory,
        }

    def _limited_cpu(self) -> float | None:
        for group in self._groups:
            with suppress(OSError, ValueError):  # No such file, or "max".
                if (group / "cpu.max").exists():
                    quota, period = map(int, (group / "cpu.max").read_text().split())
                    used = _stat(group / "cpu.stat", "usage_usec") / 1e6
                else:  # Version 1.
                    quota = _number(group / "cpu/cpu.cfs_quota_us")
                    period = _number(group / "cpu/cpu.cfs_period_us")
                    used = _number(group / "cpuacct/cpuacct.usage") / 1e9
                if quota > 0:
                    return self._cpu_share(used, cores=quota / period)
        return None

    def _cpu_share(self, used: float, cores: float) -> float:
        last, self._last = self._last, (time.monotonic(), used)
        return 100 * (used - last[1]) / (self._last[0] - last[0]) / cores if last else 0

    def _limited_memory(self) -> float | None:
        for group in self._groups:
            with suppress(OSError, ValueError):
                # Inactive file cache is given up on demand, so it does not count as use.
                if (group / "memory.max").exists():
                    limit = _number(group / "memory.max")
                    used = _number(group / "memory.current")
                    used -= _stat(group / "memory.stat", "inactive_file")
                else:
                    limit = _number(group / "memory/memory.limit_in_bytes")
                    used = _number(group / "memory/memory.usage_in_bytes")
                    used -= _stat(group / "memory/memory.stat", "total_inactive_file")
                if limit < psutil.virtual_memory().total:
                    return 100 * used / limit
        return None


def _number(file: Path) -> int:
    return int(file.read_text())


def _stat(file: Path, name: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(name) + 1])
