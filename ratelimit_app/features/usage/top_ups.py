"""Units that were granted to a client, on top of its quota."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

from ratelimit_app.request.caller import Caller
from ratelimit_app.rules.meters import Meter
from ratelimit_app.rules.rates import MAX_AMOUNT
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.base import Charge


def quota_of(meters: Iterable[Meter]) -> Meter | None:
    """Of one rule's meters, the one that a top-up adds to: its longest calendar quota."""
    quotas = (meter for meter in meters if meter.follows_calendar)
    return max(quotas, key=lambda meter: meter.period.seconds, default=None)


class TopUps:
    """They are stored and published as overrides that have `extra` units."""

    def __init__(self, overrides: Iterable[dict[str, Any]], clock: Callable[[], float]) -> None:
        self._clock = clock
        # By rule and client: the units of each, and its end.
        self._granted: defaultdict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
        for each in overrides:
            for key in product(each["rules"], each["clients"]) if each.get("extra") else ():
                self._granted[key].append((each["extra"], each["ends"]))
        self._rules = {rule for rule, _ in self._granted}

    def concern(self, rules: Iterable[Rule]) -> bool:
        return any(rule.name in self._rules and not rule.source for rule in rules)

    def add_to(self, caller: Caller, charges: list[Charge]) -> list[Charge]:
        changed = []
        for meter, client in charges:
            granted = self._granted.get((meter.rule.name, client))
            if granted and meter is quota_of(m for m, _ in charges if m.rule is meter.rule):
                extra = sum(units for units, ends in granted if ends > self._clock())
                amount = min(meter.amount + extra, MAX_AMOUNT)
                meter = meter.but(amount=amount, burst=amount, extra=amount - meter.amount)
            changed.append((meter, client))
        return changed
