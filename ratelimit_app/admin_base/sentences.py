"""Describes limits and rules in plain words."""

from collections.abc import Iterator

from django.contrib.humanize.templatetags.humanize import intcomma
from django.utils.translation import gettext as _
from django.utils.translation import ngettext, pgettext

from ratelimit_app.rules.keys import GLOBAL, IP, NETWORK, USER, Need
from ratelimit_app.rules.limits import Algorithm, Limit
from ratelimit_app.rules.naming import Naming
from ratelimit_app.rules.rates import Period, Rate
from ratelimit_app.rules.rule import (
    ANONYMOUS,
    AUTHENTICATED,
    FAILED_LOGINS,
    MAX_SYNC_WAIT_SECONDS,
    MAX_SYNC_WAITERS,
    MESSAGES,
    REQUESTS,
    VERIFIED_BROWSER,
    Mode,
    Rule,
)


def length(period: Period) -> str:
    """A period as it is written after "every": "minute", or "5 minutes"."""
    if period.count > 1:
        return _duration(period)
    return {
        "second": pgettext("every", "second"),
        "minute": pgettext("every", "minute"),
        "hour": pgettext("every", "hour"),
        "day": pgettext("every", "day"),
        "week": pgettext("every", "week"),
        "month": pgettext("every", "month"),
    }[period.unit]


def pace(rate: Rate) -> str:
    """An even rate in its simplest exact form: 60/minute is "one a second"."""
    amount = rate.amount
    seconds = rate.period.seconds
    if amount % seconds == 0:
        each = amount // seconds
        return ngettext("one a second", "%(n)s a second", each) % {"n": intcomma(each)}
    if seconds % amount == 0 and amount > 1:
        return _("one every %(period)s") % {"period": length(Period.of(seconds // amount))}
    words = {"amount": intcomma(amount), "period": length(rate.period)}
    return _("%(amount)s every %(period)s, evenly") % words


def limit_in_words(limit: Limit) -> str:
    rate = limit.rate
    if limit.concurrent:
        return _("%(n)s in flight at a time") % {"n": intcomma(limit.concurrent)}
    if rate is None:
        return _("no limit")
    if rate.amount == 0:
        return _("nobody is admitted")
    words = {
        "amount": intcomma(rate.amount),
        "period": length(rate.period),
        "burst": intcomma(rate.amount if limit.burst is None else limit.burst),
        "pace": pace(rate),
    }
    if limit.algorithm is Algorithm.TOKEN_BUCKET:
        return _("%(burst)s at once, then %(pace)s") % words
    if limit.algorithm is Algorithm.SLIDING_LOG:
        return _("never more than %(amount)s in any %(period)s") % words
    if limit.algorithm is Algorithm.SLIDING_WINDOW:
        return _("about %(amount)s in any %(period)s") % words
    if limit.algorithm is Algorithm.LEAKY_BUCKET:
        if limit.burst:
            return _("%(pace)s, while up to %(burst)s more wait their turn") % words
        return _("%(pace)s, and none sooner") % words
    if limit.overage:
        return (
            _("%(amount)s every %(period)s, by the calendar; more is admitted as overage") % words
        )
    if rate.period.follows_calendar:
        return _("%(amount)s every %(period)s, by the calendar") % words
    return _("%(amount)s every %(period)s, by the clock") % words


def tier_in_words(tier: str) -> str:
    names = {"": _("Everyone"), ANONYMOUS: _("Anonymous"), AUTHENTICATED: _("Signed in")}
    return _("With a pass") if tier == VERIFIED_BROWSER else names.get(tier, tier)


def rows_by_tier(rule: Rule) -> list[tuple[str, list[Limit]]]:
    """The rule's limits, grouped by tier. Each group has its tier's name in words."""
    tiers = list(dict.fromkeys(limit.tier for limit in rule.limits))
    return [
        (
            _("Everyone else") if not tier and len(tiers) > 1 else tier_in_words(tier),
            [limit for limit in rule.limits if limit.tier == tier],
        )
        for tier in tiers
    ]


def rate_of(limit: Limit) -> str:
    """A limit in its short form, such as 100/minute."""
    if limit.rate is None:
        return limit_in_words(limit)
    burst = _(" (burst %d)") % limit.burst if limit.burst else ""
    return f"{intcomma(limit.rate.amount)}/{limit.rate.period}{burst}"


def what_counts(rule: Rule) -> Iterator[str]:
    """Sentences on what the rule counts. There are none if it just counts each request once."""
    if rule.unit != REQUESTS:
        yield _("The amounts are in %s.") % rule.unit
    if rule.count == FAILED_LOGINS:
        yield _("Only failed logins count.")
    if rule.statuses:
        yield _("Only responses with status %s count.") % ", ".join(rule.statuses)
    if rule.cost > 1:
        yield _("Each request spends %(cost)d.") % {"cost": rule.cost}
    if rule.shed_load:
        yield _("While the site is overloaded, it refuses the lowest tiers with 503.")
    if rule.edge:
        yield _("Only the edge enforces it, through Envoy.")


def only_for(rule: Rule) -> Iterator[str]:
    """Sentences on the hosts and conditions that narrow the rule."""
    if rule.hosts:
        yield _("It is only for the hosts %s.") % ", ".join(rule.hosts)
    for condition in rule.conditions:
        yield _("It is only for requests with %s.") % condition_in_words(condition)


def remarks(rule: Rule) -> Iterator[str]:
    """A sentence for the key, and for each other field that is not at its default."""
    if rule.limits:
        yield _key_in_words(rule)
    yield from what_counts(rule)
    if rule.edge and rule.need is Need.USER:
        yield _("The edge knows users and tiers only from JWTs. Other callers are anonymous there.")
    if rule.shed_load:
        yield _("Callers on the allow list, and staff in the admin, are never shed.")
    if rule.unit == MESSAGES:
        yield _("Each incoming WebSocket message spends one. With none left, no socket opens.")
    elif rule.unit != REQUESTS:
        yield _("It admits a request while any are left, and spends what the view charges.")
    if rule.methods and not rule.paths + rule.views + rule.scopes:
        yield _("It is only for %s.") % ", ".join(rule.methods)
    yield from only_for(rule)
    if rule.is_breaker:
        yield _("When the limit is used up, the rule answers 503 and the view is not called.")
    if rule.lockout:
        steps = _(", then ").join(_duration(step) for step in rule.lockout)
        yield _("A client that runs out is locked out for %s.") % steps
    if not rule.shows_quota:
        yield _("Responses do not show how much is left.")
    if rule.distinct:
        yield _("One that repeats an earlier %s is not counted again.") % ", ".join(rule.distinct)
    if rule.known_browsers:
        yield _("A browser that has signed in to the account before has a counter of its own.")
    if rule.challenge:
        yield _("A browser that is refused can earn a pass, which has a counter of its own.")
    if rule.tests_only_suspects:
        yield _("Only clients that have failed are looked up in Redis.")
    elif rule.prefetch:
        yield _("Each process takes units of a busy counter in advance.")
    if rule.adaptive:
        yield _("Under load the limits shrink, but never below a tenth.")
    if rule.mode is Mode.SHADOW:
        yield _("As a shadow rule it refuses nobody, and only counts what it would refuse.")
    if any(limit.queues for limit in rule.limits):
        yield _(
            "A sync request that waits holds a worker thread. So it waits at most %(seconds)d "
            "seconds, and at most %(waiters)d wait in a process; the rest get 429."
        ) % {"seconds": MAX_SYNC_WAIT_SECONDS, "waiters": MAX_SYNC_WAITERS}


def about_the_ledger(rule: Rule, naming: Naming) -> str:
    """Say whether the ledger keeps the rule's usage, and if not, why."""
    reason = {
        "key": _("it does not count per exactly one client: user, or a kind"),
        "count": _("it counts only failures"),
        "edge": _("it is for the edge"),
        "limits": _("it counts requests, and has no limit of a day or longer"),
    }.get(naming.left_out_of_ledger(rule) or "")
    if not reason and naming.in_ledger(rule):
        kept = _("The ledger keeps what each user or client uses of it, for invoices.")
        rates = (row.rate for row in rule.limits if row.rate and row.tier != ANONYMOUS)
        if any(rate.amount == 0 and rate.period.follows_calendar for rate in rates):
            return kept + " " + _("Under a quota of 0, a client can still use granted units.")
        return kept
    return _("The ledger does not keep its usage, because %s.") % (
        reason or _("it is not enforced")
    )


def in_brief(rule: Rule) -> tuple[str, str]:
    """The name of a rule with one row, and all about it in one paragraph."""
    words = {"paths": ", ".join(rule.paths), "limit": limit_in_words(rule.limits[0])}
    return rule.name, " ".join([_("On %(paths)s: %(limit)s.") % words, *remarks(rule)])


def _duration(period: Period) -> str:
    n = period.count
    return {
        "second": ngettext("%(n)d second", "%(n)d seconds", n),
        "minute": ngettext("%(n)d minute", "%(n)d minutes", n),
        "hour": ngettext("%(n)d hour", "%(n)d hours", n),
        "day": ngettext("%(n)d day", "%(n)d days", n),
        "week": ngettext("%(n)d week", "%(n)d weeks", n),
        "month": ngettext("%(n)d month", "%(n)d months", n),
    }[period.unit] % {"n": n}


def _key_in_words(rule: Rule) -> str:
    if rule.key == (GLOBAL,):
        return _("One counter is shared by all callers.")
    names = {
        IP: _("address"),
        NETWORK: _("network (a /24, or an IPv6 /48)"),
        USER: _("user (or API key, or else address)"),
    }
    parts = " + ".join(names.get(part, part) for part in rule.key)
    return _("Each %(parts)s has its own counter.") % {"parts": parts}


def condition_in_words(condition: str) -> str:
    return condition.replace("\n", _(" or "))
