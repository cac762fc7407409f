"""Alerts: raised once for an incident across all workers, and sent off the request path."""

import html
import json
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple
from urllib.request import Request, urlopen

from django.core.mail import mail_admins
from django.db import IntegrityError, transaction
from django.db.models import F, QuerySet, Sum
from django.utils.translation import gettext as _

from ratelimit_app import signals
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.conf import AlertSettings
from ratelimit_app.features.history import links, records, totals
from ratelimit_app.features.history.models import Alert, Record
from ratelimit_app.models.database import primary, writing
from ratelimit_app.request.blocks import BLOCKED, NEAR
from ratelimit_app.request.decision import DENY_LIST
from ratelimit_app.rules.meters import MeterKind
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.rule import MAX_SYNC_WAIT_SECONDS
from ratelimit_app.rules.text import printable
from ratelimit_app.rules.words import Sentence, gettext_noop

logger = logging.getLogger("ratelimit_app.alerts")

MAX_AN_HOUR = 20  # The most alerts of each kind in an hour.
_BLOCKS_WINDOW = 300
CALM_SECONDS = 600  # A rule's incident ends after this many seconds without a high block rate.
_REDIS_CALM = 4  # An outage's incident ends when no worker has reported it for this many seconds.
_WEBHOOK_TIMEOUT = 5
_NAMED = 3  # How many networks, and how many routes, the alert of a flood names.


class Observation(NamedTuple):
    """A finding of one process. It opens an incident for `lasts` seconds, or ends it if 0."""

    kind: str
    incident: str
    text: Sentence = Sentence("", {})
    lasts: float = 0


def outage(fault: str) -> Observation:
    message = gettext_noop("Redis failed, so rules follow their outage setting. %(fault)s")
    return Observation("redis_down", "redis", Sentence.of(message, fault=fault), _REDIS_CALM)


def act_on(finding: Observation, options: AlertSettings) -> None:
    if finding.lasts:
        open_incident(*finding, options)
    elif (found := Alert.objects.using(primary()).filter(incident=finding.incident)).exists():
        with writing():
            found.update(until=0, incident=None)


def check(options: AlertSettings, redis_answers: Callable[[], bool] = lambda: True) -> None:
    """Close ended incidents and raise new alerts. The keeper runs this every few seconds."""
    now = time.time()
    over = Alert.objects.using(primary()).filter(incident__isnull=False, until__lt=now)
    # Workers also stop reporting an outage when they restart, or have no requests.
    if over.filter(kind="redis_down").exists() and not redis_answers():
        over = over.exclude(kind="redis_down")
    if over.exists():
        with writing():
            is_back = over.filter(kind="redis_down").update(incident=None)
            over.update(incident=None)
        if is_back:
            text = Sentence.of(gettext_noop("Redis is back, and limits are shared again."))
            open_incident("redis_up", None, text, 0, options)
    # An overload has an alert of its own, which explains a high block rate too.
    shedding = {incident.split()[1] for incident in _open_incidents("overload")}
    for rule, figures in totals.by_rule(totals.since(_BLOCKS_WINDOW)).items():
        total = figures["allowed"] + figures["blocked"]
        is_high = total >= options.min_requests and figures["blocked"] > options.block_share * total
        if is_high and rule != DENY_LIST and rule not in shedding:
            text = _flood(rule, figures["blocked"] / total, total)
            open_incident("blocks", f"blocks {rule}", text, CALM_SECONDS, options)
    _check_quotas(now, options)


def _open_incidents(kind: str) -> set[str]:
    alerts = Alert.objects.using(primary()).filter(kind=kind, incident__isnull=False)
    return set(map(str, alerts.values_list("incident", flat=True)))


def _flood(rule: str, share: float, total: int) -> Sentence:
    message = gettext_noop(
        "Rule %(rule)s blocked %(share)s of its %(total)s requests in the last five minutes."
    )
    values = {"rule": rule, "share": f"{share:.0%}", "total": f"{total:,}"}
    if f"blocks {rule}" in _open_incidents("blocks"):
        return Sentence(message, values)  # It only extends the incident, so spare the queries.
    blocks = totals.since(_BLOCKS_WINDOW, Record).filter(event=BLOCKED, rule=rule).order_by()
    if networks := _top_networks(blocks):
        message = gettext_noop(
            "Rule %(rule)s blocked %(share)s of its %(total)s requests in the last five minutes. "
            "Most recorded blocks are from %(networks)s, on the routes %(routes)s."
        )
        routes = blocks.values_list("route").annotate(total=Sum("count")).order_by("-total")
        values["routes"] = ", ".join(printable(name, 50) or "–" for name, _n in routes[:_NAMED])
        values["networks"] = ", ".join(networks)  # `erasing` reads them.
    return Sentence(message, values)


def _top_networks(blocks: QuerySet[Record]) -> list[str]:
    """The networks with most blocks. One with a single client is named by that client's address."""
    networks: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for address, count in blocks.exclude(address="").values_list("address").annotate(Sum("count")):
        origin = origin_of(address)
        networks[origin.network][origin.name] += count
    ranked = sorted(networks.items(), key=lambda each: -each[1].total())[:_NAMED]
    return [network if len(clients) > 1 else min(clients) for network, clients in ranked]


def check_accounts(rules: list[str], options: AlertSettings) -> None:
    """Raise an alert for each of these login rules by account that is refusing guesses."""
    refusals = Record.objects.using(primary()).filter(event=BLOCKED, at__gt=time.time() - 60)
    # A shorter wait means only that other logins were in flight.
    refusals = refusals.filter(rule__in=rules, until__gt=F("at") + MAX_SYNC_WAIT_SECONDS)
    message = gettext_noop(
        "Passwords are being guessed: rule %(rule)s is refusing logins to an account. "
        "The dashboard names it."
    )
    for rule in set(refusals.exclude(username="").values_list("rule", flat=True)):
        text = Sentence.of(message, rule=rule)
        open_incident("blocks", f"blocks {rule}", text, CALM_SECONDS, options)


def _check_quotas(now: float, options: AlertSettings) -> None:
    near = Record.objects.using(primary()).filter(event=NEAR, at__gt=now - 60)
    known = _open_incidents("quota")
    for record in near[:2000]:
        (meter,) = records.meters_of(record)
        incident = f"quota {meter.counter} {record.client}"
        is_window = meter.kind is MeterKind.FIXED_WINDOW
        lasts = record.until - now if is_window else meter.period.seconds
        if meter.period.seconds >= DAY and lasts > 0 and incident not in known:
            known.add(incident)
            message = gettext_noop(
                "%(who)s has used at least %(share)s of %(quota)s in rule %(rule)s."
            )
            quota = f"{meter.amount:,}/{meter.period}"
            share = f"{options.quota_share:.0%}"
            text = Sentence.of(message, who=record.who, share=share, quota=quota, rule=record.rule)
            text.values.update(owner=record.owner, at=str(record.at))  # For `erasing`.
            if not open_incident("quota", incident, text, lasts, options):
                return


def open_incident(
    kind: str, incident: str | None, text: Sentence, lasts: float, options: AlertSettings
) -> bool:
    """Open an incident, or extend it. Returns False if this kind has reached its hourly maximum."""
    alerts = Alert.objects.using(primary())
    now = time.time()
    with writing():
        if incident and alerts.filter(incident=incident).update(until=now + lasts):
            return True
        if alerts.filter(kind=kind, at__gt=now - 3600).count() >= MAX_AN_HOUR:
            return False
        try:
            with transaction.atomic(primary()):
                alert = alerts.create(
                    kind=kind,
                    incident=incident,
                    text=text.english[:500],
                    sentence=text,
                    at=now,
                    until=now + lasts,
                )
        except IntegrityError:  # Another worker was first.
            return True
    _send(alert, options)
    return True


def _send(alert: Alert, options: AlertSettings) -> None:
    logger.warning("Alert: %s", alert.text, extra={"ratelimit": {"kind": alert.kind}})
    signals.alert_raised.send_robust(None, alert=alert)
    for way, deliver in (("mail", _mail), ("webhook", _post)):
        try:
            deliver(alert, options)
        except Exception as error:
            # Log only the error's type: its text could contain the webhook's secret URL.
            logger.error("An alert was not delivered (%s): %s", way, type(error).__name__)


def _mail(alert: Alert, options: AlertSettings) -> None:
    if options.mail_admins:
        body = f"{alert.translated}\n{links.link_to(alert, options.site_url)}".strip()
        mail_admins(_("Rate limits: %s") % alert.get_kind_display(), body)


def _post(alert: Alert, options: AlertSettings) -> None:
    if options.webhook:
        text = f"{alert.text}\n{links.link_to(alert, options.site_url)}".strip()
        # Escaped as Slack asks, so that a username cannot mention a channel or make a link.
        message = {"text": html.escape(text, quote=False), "mrkdwn": False}
        headers = {"Content-Type": "application/json"}
        request = Request(options.webhook, json.dumps(message).encode(), headers)
        urlopen(request, timeout=_WEBHOOK_TIMEOUT).close()
