"""Which tiers the site is shedding now, according to the records of all workers and services."""

import time
from collections import defaultdict
from typing import NamedTuple

from ratelimit_app.admin_base.formats import tier_name
from ratelimit_app.features.history.models import Record
from ratelimit_app.features.shedding.symptoms import Symptom
from ratelimit_app.models.database import primary
from ratelimit_app.request.blocks import BLOCKED, WOULD_BLOCK
from ratelimit_app.rules.rule import ANONYMOUS
from ratelimit_app.rules.words import Sentence, gettext_noop

_RECENT_SECONDS = 10
# By the symptom, and whether the rule is a shadow rule.
_MESSAGES: dict[tuple[str, bool], str] = {
    (Symptom.QUEUE, False): gettext_noop(
        "The site is overloaded: requests wait over a second for a worker. "
        "Rule %(rule)s is refusing %(tiers)s callers with 503."
    ),
    (Symptom.QUEUE, True): gettext_noop(
        "The site is overloaded: requests wait over a second for a worker. "
        "Rule %(rule)s is a shadow rule, and would refuse %(tiers)s callers with 503."
    ),
    (Symptom.SLOWDOWN, False): gettext_noop(
        "The site is overloaded: requests get slower as more of them are in flight. "
        "Rule %(rule)s is refusing %(tiers)s callers with 503."
    ),
    (Symptom.SLOWDOWN, True): gettext_noop(
        "The site is overloaded: requests get slower as more of them are in flight. "
        "Rule %(rule)s is a shadow rule, and would refuse %(tiers)s callers with 503."
    ),
}


class RuleShedding(NamedTuple):
    """What one rule has refused, or would have, in the last few seconds."""

    rule: str
    is_shadow: bool
    symptom: str
    tiers: list[str]

    @property
    def sentence(self) -> Sentence:
        message = _MESSAGES[self.symptom, self.is_shadow]
        return Sentence.of(message, rule=self.rule, tiers=", ".join(self.tiers))

    @property
    def translated(self) -> str:
        return self._replace(tiers=list(map(tier_name, self.tiers))).sentence.translated


def current() -> list[RuleShedding]:
    records = Record.objects.using(primary()).filter(
        event__in=(BLOCKED, WOULD_BLOCK),
        at__gt=time.time() - _RECENT_SECONDS,
        overload__in=list(Symptom),
    )
    tiers = defaultdict(set)
    rows = records.order_by().values_list("rule", "event", "overload", "rule_tier").distinct()
    for rule, event, symptom, tier in rows:
        tiers[rule, event == WOULD_BLOCK, symptom].add(tier or ANONYMOUS)
    return [RuleShedding(*subject, sorted(own)) for subject, own in sorted(tiers.items())]
