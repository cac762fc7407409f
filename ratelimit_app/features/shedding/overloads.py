"""Whom the site is shedding just now, going by the records of all workers and services."""

import time
from collections import defaultdict
from typing import NamedTuple

from ratelimit_app.features.history.models import Record
from ratelimit_app.features.shedding.symptoms import Symptom
from ratelimit_app.models.database import primary
from ratelimit_app.request.blocks import BLOCKED, WOULD_BLOCK
from ratelimit_app.rules.rule import ANONYMOUS

_RECENT_SECONDS = 10
_CAUSES: dict[str, str] = {
    Symptom.QUEUE: "requests wait over a second for a worker",
    Symptom.SLOWDOWN: "requests get slower as more of them are in flight",
}


class RuleShedding(NamedTuple):
    """What one rule has refused, or would have, in the last few seconds."""

    rule: str
    is_shadow: bool
    symptom: str
    tiers: list[str]

    def __str__(self) -> str:
        act = "is a shadow rule, and would refuse" if self.is_shadow else "is refusing"
        return (
            f"The site is overloaded: {_CAUSES[self.symptom]}. Rule {self.rule} {act} "
            f"{' and '.join(self.tiers)} callers with 503."
        )


def current() -> list[RuleShedding]:
    records = Record.objects.using(primary()).filter(
        event__in=(BLOCKED, WOULD_BLOCK),
        at__gt=time.time() - _RECENT_SECONDS,
        overload__in=list(_CAUSES),
    )
    tiers = defaultdict(set)
    rows = records.order_by().values_list("rule", "event", "overload", "rule_tier").distinct()
    for rule, event, symptom, tier in rows:
        tiers[rule, event == WOULD_BLOCK, symptom].add(tier or ANONYMOUS)
    return [RuleShedding(*subject, sorted(own)) for subject, own in sorted(tiers.items())]
