"""Checks stored overrides: whether one is valid, and on which rules it has an effect."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import NamedTuple

from django.db.models import QuerySet
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimit_app import models
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.lists.models import Override
from ratelimit_app.models.database import primary
from ratelimit_app.request.clients import ClientId
from ratelimit_app.rules.keys import GLOBAL, IP, USER
from ratelimit_app.rules.rule import BUILT_IN_TIERS, Mode, Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.text import MAX_SHOWN

_SAME_CLICK = timedelta(seconds=10)


class Effect(NamedTuple):
    """The names of the rules on which an override applies, and on which a newer one does."""

    changes: list[str]
    replaced_on: list[str]


def unexpired() -> QuerySet[Override]:
    rows = Override.objects.using(primary()).filter(ends__gt=timezone.now())
    return rows.exclude(multiplier=1, tier="")  # Release 0.3 saves a top-up in this form.


def effect(override: Override, rulebook: Rulebook, others: Sequence[Override]) -> Effect:
    """The rules that an override changes. `others` are unexpired overrides, of any clients."""
    newer = [each for each in others if each.pk > override.pk and _have_one_client(each, override)]
    reached = [rule for rule in rulebook.rules.values() if _reaches(override, rule, rulebook)]
    replaced = [rule for rule in reached if any(_reaches(each, rule, rulebook) for each in newer)]
    changed = [r for r in reached if r not in replaced and not _obstacle(override, r, rulebook)]
    return Effect([rule.name for rule in changed], [rule.name for rule in replaced])


def blank_for(subject: Subject) -> Override:
    return Override(
        who=subject.label[:MAX_SHOWN],
        user=subject.user,
        client=subject.other_client,
        clients=sorted(subject.clients),
    )


def problems_of(override: Override, rulebook: Rulebook) -> list[tuple[str | None, str]]:
    """Why the override cannot be saved. Each reason comes with the field that it is about."""
    multiplier = override.multiplier
    tier = override.tier
    if not (isinstance(multiplier, int | float) and 0.01 <= multiplier <= 10_000):
        return [("multiplier", _("The multiplier is a number from 0.01 to 10,000."))]
    if multiplier == 1 and not tier:
        return [(None, _("Give a multiplier other than 1, or another tier."))]
    tiers = [*models.Tier.objects.using(primary()).values_list("name", flat=True), *BUILT_IN_TIERS]
    if tier and tier not in tiers:
        return [("tier", no_tier(tier, tiers))]
    message = _("This would change nothing under “%(rule)s”. %(why)s")
    return [
        ("rules", message % {"rule": rule.name, "why": why})
        for rule in filter(None, map(rulebook.rules.get, override.rules))
        if (why := _obstacle(override, rule, rulebook))
    ]


def no_tier(name: str, tiers: Iterable[str]) -> str:
    return f"There is no tier {name!r}. Tiers: {', '.join(tiers) or 'none'}."


def _obstacle(override: Override, rule: Rule, rulebook: Rulebook) -> str | None:
    """Why the override can change nothing under a rule that it names."""
    if rule.mode is Mode.OFF:
        return _("It is off.")
    names_account = any(part.names_account for part in rule.parts)
    if _is_for_known_client(override) and rule.acts_before_authentication and not names_account:
        return _("It acts before the caller is known. Grant the override to the address instead.")
    if _is_for_value(override) and not _may_count_value(rule):
        return _("Its key does not have this value.")
    if override.multiplier == 1 and not (rule.has_tiers or rule.shed_load):
        return _("It has the same limits for every tier. Give a multiplier instead.")
    rows = rule.limits_for(override.tier) if rulebook.tier_named(override.tier) else rule.limits
    if not override.tier and not any(
        row.concurrent or (row.rate and row.rate.amount) for row in rows
    ):
        return _("It has no amount to multiply.")
    return None


def is_repeat(override: Override) -> bool:
    """Whether the client's latest override is the same, and ends within seconds of this one."""
    own = unexpired().filter(who=override.who).order_by("-pk")
    latest = next((each for each in own if _have_one_client(each, override)), None)
    if latest is None or _terms(latest) != _terms(override):
        return False
    return abs(latest.ends - override.ends) < _SAME_CLICK


def _terms(override: Override) -> tuple[object, ...]:
    return override.multiplier, override.tier, sorted(override.rules), override.note


def _have_one_client(one: Override, other: Override) -> bool:
    return not set(one.clients).isdisjoint(other.clients)


def _is_for_known_client(override: Override) -> bool:
    return override.user_id is not None or bool(override.client)


def _is_for_value(override: Override) -> bool:
    """Whether it is for a key's value, such as a header's, and for no address or known client."""
    are_digests = all(client.startswith("#") for client in override.clients)
    return are_digests and not _is_for_known_client(override)


def _may_count_value(rule: Rule) -> bool:
    return any(part.is_value or part.text == USER for part in rule.parts)


def _reaches(override: Override, rule: Rule, rulebook: Rulebook) -> bool:
    """Whether `ActiveOverride.applies` would be true, as far as is known without a request."""
    if override.rules or rule.protects_login or GLOBAL in rule.key:
        return rule.name in override.rules
    if _is_for_known_client(override):
        kind = ClientId.parse(override.client).kind if override.client else USER
        return kind in rule.key or (USER in rule.key and kind not in rulebook.naming.kinds)
    if _is_for_value(override):
        return _may_count_value(rule)
    return IP in rule.key or USER in rule.key
