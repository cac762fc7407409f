"""Under which rules requests are slow. A slowdown sheds only under those."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from ratelimit_app.stores.cache import Cache

_MAX_RULES = 1000
_KEPT = 0.8  # Of the sums, at each request. So about the last five count.


@dataclass(slots=True)
class _Work:
    late: float = 0
    all: float = 0
    slow_at: float = -math.inf


class SlowRules:
    """When most of the recent work under each set of rules was last late."""

    def __init__(self) -> None:
        self._work: Cache[Hashable, _Work] = Cache(_MAX_RULES)

    def note(self, rules: Hashable, usual: float, is_late: bool, now: float) -> None:
        if (work := self._work.get(rules)) is None:
            self._work[rules] = work = _Work()
        work.all = _KEPT * work.all + usual
        work.late = _KEPT * work.late + usual * is_late
        if work.late > work.all / 2:
            work.slow_at = now

    def were_slow(self, rules: Hashable, since: float) -> bool:
        return rules in self._work and self._work[rules].slow_at >= since
