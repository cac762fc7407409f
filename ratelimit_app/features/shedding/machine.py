"""CPU and memory use in percent: of the container's limits where it has any, else of the host."""

import time
from contextlib import suppress
from pathlib import Path

import psutil


class Machine:
    """Reads CPU and memory use. psutil sees only the host, so limits come from the cgroup."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._mount = root / "sys/fs/cgroup"
        self._own: dict[str, Path] = {}  # This process's group, by controller; "" in version 2.
        with suppress(OSError, ValueError):
            for line in (root / "proc/self/cgroup").read_text().splitlines():
                _, controllers, group = line.split(":", 2)
                self._own |= dict.fromkeys(controllers.split(","), Path(group.lstrip("/")))
        self._last: tuple[float, float] | None = None  # A time, and the CPU seconds used by then.

    def read(self) -> dict[str, float]:
        cpu = self._limited_cpu()
        memory = self._limited_memory()
        return {
            "cpu": psutil.cpu_percent() if cpu is None else cpu,
            "memory": psutil.virtual_memory().percent if memory is None else memory,
        }

    def _groups(self, controller: str) -> list[Path]:
        """The process's own group and those above it, since any of them may hold the limit."""
        own = self._own.get(controller, self._own.get("", Path()))
        return [own, *own.parents]

    def _limited_cpu(self) -> float | None:
        for group in self._groups("cpu"):
            with suppress(OSError, ValueError):  # No such file, or "max".
                if (folder := self._mount / group).joinpath("cpu.max").exists():
                    quota, period = map(int, (folder / "cpu.max").read_text().split())
                    used = _stat(folder / "cpu.stat", "usage_usec") / 1e6
                else:  # Version 1.
                    quota = _number(self._mount / "cpu" / group / "cpu.cfs_quota_us")
                    period = _number(self._mount / "cpu" / group / "cpu.cfs_period_us")
                    used = _number(self._mount / "cpuacct" / group / "cpuacct.usage") / 1e9
                if quota > 0:
                    return self._cpu_share(used, cores=quota / period)
        return None

    def _cpu_share(self, used: float, cores: float) -> float:
        """The percentage of these cores that was used since the last reading."""
        now = time.monotonic()
        last, self._last = self._last, (now, used)
        return 100 * (used - last[1]) / (now - last[0]) / cores if last else 0

    def _limited_memory(self) -> float | None:
        for group in self._groups("memory"):
            with suppress(OSError, ValueError):
                # Inactive file cache is given up on demand, so it does not count as use.
                if (folder := self._mount / group).joinpath("memory.max").exists():
                    limit = _number(folder / "memory.max")
                    used = _number(folder / "memory.current")
                    used -= _stat(folder / "memory.stat", "inactive_file")
                else:  # Version 1.
                    folder = self._mount / "memory" / group
                    limit = _number(folder / "memory.limit_in_bytes")
                    used = _number(folder / "memory.usage_in_bytes")
                    used -= _stat(folder / "memory.stat", "total_inactive_file")
                if limit < psutil.virtual_memory().total:
                    return 100 * used / limit
        return None


def _number(file: Path) -> int:
    return int(file.read_text())


def _stat(file: Path, name: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(name) + 1])
