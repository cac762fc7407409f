"""The figures of the dashboard, for a period and optionally for one rule, tier or route."""

import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from django.db.models import F, Max, QuerySet, Sum
from django.http import HttpResponse
from django.utils.http import urlencode
from django.utils.text import slugify
from django.utils.translation import gettext_lazy as _

from ratelimit_app import models, spreadsheet
from ratelimit_app.admin_base.formats import moment, tier_name
from ratelimit_app.features.history import standing, totals
from ratelimit_app.features.history.chart import chart
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.blocks import BLOCKED, NEAR, WOULD_BLOCK
from ratelimit_app.request.caller import Caller, Origin, user_client
from ratelimit_app.rules.rates import parse_period
from ratelimit_app.rules.rule import CHALLENGED, VERIFIED_BROWSER
from ratelimit_app.rules.text import printable

PERIODS = {"1h": _("Hour"), "1d": _("Day"), "1w": _("Week"), "30d": _("Month")}
_LISTED = 10
_RANKED = 1000
_CHECKED = 100  # How many records are checked against Redis, to see which are still current.
_EVERYONE = Caller(Origin(None)).public_name(("global",))
_LABELS = {"rule": _("rule"), "tier": _("tier"), "route": _("route")}
Row = dict[str, Any]


class Figures:
    """The dashboard's totals, tables and chart. Each is computed when it is first used."""

    def __init__(self, query: Mapping[str, Any], runtime: Runtime) -> None:
        self.period = query["period"] if query.get("period") in PERIODS else "1d"
        self.only = {name: printable(query[name]) for name in _LABELS if name in query}
        self.only_query = urlencode(self.only)
        self.query = urlencode({"period": self.period, **self.only})
        self._seconds = parse_period(self.period).seconds
        self._runtime = runtime
        self._counts = totals.since(self._seconds).filter(**self.only)
        self._all_rules = "rule" not in self.only
        self._requests = self._counts.filter(rule="") if self._all_rules else self._counts
        self._records = totals.since(self._seconds, models.Record).filter(**self.only)

    def only_in_words(self) -> list[tuple[object, str]]:
        return [(_LABELS[n], tier_name(v) if n == "tier" else v) for n, v in self.only.items()]

    @cached_property
    def total(self) -> Row:
        sums = {name: sum(row[name] for row in self.tiers) for name in totals.FIGURES}
        return _row("", sums, are_totals=self._all_rules)

    @cached_property
    def chart(self) -> dict[str, Any]:
        return chart(self._requests, self._seconds, are_totals=self._all_rules)

    @cached_property
    def rules(self) -> list[Row]:
        keys = dict(models.Rule.objects.values_list("name", "pk"))
        counted = totals.by_rule(self._counts, also=() if self.only else keys)
        return _ranked([_row(name, own) | {"pk": keys.get(name)} for name, own in counted.items()])

    @cached_property
    def tiers(self) -> list[Row]:
        return self._by("tier")

    @cached_property
    def challenges(self) -> int:
        return sum(row["blocked"] for row in self.tiers if row["name"] == CHALLENGED)

    @cached_property
    def served_with_pass(self) -> int:
        return sum(row["allowed"] for row in self.tiers if row["name"] == VERIFIED_BROWSER)

    @cached_property
    def routes(self) -> list[Row]:
        return self._by("route") if self._all_rules else []

    @cached_property
    def most_blocked(self) -> Row:
        return self._top(BLOCKED, _LISTED)

    @cached_property
    def most_shadowed(self) -> Row:
        return self._top(WOULD_BLOCK, _LISTED)

    @cached_property
    def recent(self) -> QuerySet[models.Record]:
        return self._records.filter(event=BLOCKED)[:_LISTED]

    @cached_property
    def lockouts(self) -> list[standing.Standing]:
        return standing.lockouts(standing.locked_out(**self.only)[:_CHECKED], self._runtime)

    @cached_property
    def near(self) -> list[standing.Standing]:
        # Check long-period quotas first, because they stay near their limit the longest.
        near = models.Record.objects.filter(event=NEAR, **self.only)
        candidates = [*near.order_by("-until")[:_CHECKED], *near[:_CHECKED]]
        return standing.near_limits(candidates, self._runtime)

    def ranking(self, event: str) -> Row:
        return self._top(event, _RANKED) | {"is_whole": True}

    def as_csv(self) -> HttpResponse:
        until = f"{moment(time.time()):%Y-%m-%d-%H%M}"
        name = slugify(" ".join(["rate-limits", self.period, "until", until, *self.only.values()]))
        tables = {
            "total": [self.total],
            "rule": self.rules,
            "tier": self.tiers,
            "route": self.routes,
        }
        rows: list[list[Any]] = [["by", "name", *totals.FIGURES]]
        for kind, table in tables.items():
            rows += ([kind, row["name"], *map(row.get, totals.FIGURES)] for row in table)
        top = self.ranking(BLOCKED)
        kind = "client (at least)" if top["is_approximate"] else "client"
        rows += ([kind, record.who, "", record.count, ""] for record in top["clients"])
        text = "\ufeff" + "\r\n".join(spreadsheet.lines(rows)) + "\r\n"  # Excel needs the BOM.
        headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
        return HttpResponse(text, "text/csv; charset=utf-8", headers=headers)

    def _by(self, label: str) -> list[Row]:
        sums = totals.summed(self._requests, label).items()
        return _ranked([_row(name, f, self._all_rules) for (name,), f in sums if any(f.values())])

    def _top(self, event: str, limit: int) -> Row:
        """The clients to whom the event has happened most often."""
        own = self._records.filter(event=event)
        recorded = own.aggregate(total=Sum("count"))["total"] or 0
        rows = [self.total] if self.only.keys() & {"rule", "route"} else self.rules
        is_approximate = recorded < sum(row[event] for row in rows)
        shared = own.filter(client=_EVERYONE)
        found = self._most_frequent(own.exclude(client=_EVERYONE), "client", limit + 1)
        found += self._senders(shared, limit + 1)
        # Two rules may have refused the same request, so a client keeps its higher count.
        highest: dict[str, models.Record] = {}
        for record in sorted(found, key=lambda record: -record.count):
            highest.setdefault(record.client, record)
        is_approximate |= len(highest) < len(found) or shared.filter(user="", network="").exists()
        return {
            "event": event,
            "clients": list(highest.values())[:limit],
            "has_more": len(highest) > limit,
            "is_approximate": is_approximate,
        }

    def _senders(self, shared: QuerySet[models.Record], limit: int) -> list[models.Record]:
        """The users and the anonymous addresses behind a counter that everyone shares."""
        users = self._most_frequent(shared.exclude(user=""), "user", limit)
        for record in users:
            record.client = user_client(record.user)
            record.who = record.username or record.client
        addresses = self._most_frequent(
            shared.filter(user="").exclude(network=""), "network", limit
        )
        for record in addresses:
            record.client = record.who = record.network
            record.username = ""
        return users + addresses

    def _most_frequent(self, records: Any, field: str, limit: int) -> list[models.Record]:
        """The latest record for each top value of the field, with all its requests as `count`."""
        requests = F("count") - F("repeats") if self._all_rules else F("count")
        groups = records.order_by().values_list(field).annotate(total=Sum(requests), last=Max("at"))
        top = list(groups.order_by("-total")[:limit])
        wanted = {f"{field}__in": [row[0] for row in top], "at__in": [row[2] for row in top]}
        latest = {getattr(record, field): record for record in records.filter(**wanted)}
        found = []
        for value, total, _last in top:
            if record := latest.get(value):  # It may have been merged or erased meanwhile.
                record.count = int(total)
                found.append(record)
        return found


def _row(name: str, figures: dict[str, int], are_totals: bool = False) -> Row:
    """A table's row. In the site's totals, a request that would be blocked is also allowed."""
    requests = sum(figures.values()) - (figures["would_block"] if are_totals else 0)
    share = 100 * figures["blocked"] / requests if requests else 0
    return {"name": name, "requests": requests, "share": share, **figures}


def _ranked(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (-row["blocked"], -row["requests"], row["name"]))
