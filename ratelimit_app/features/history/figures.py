"""The figures of the dashboard, for a period and optionally for one rule, tier or route."""

import csv
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from django.db.models import Max, QuerySet, Sum
from django.http import HttpResponse
from django.utils.http import urlencode
from django.utils.text import slugify
from django.utils.translation import gettext_lazy as _

from ratelimit_app import models
from ratelimit_app.admin_base.formats import moment, tier_name
from ratelimit_app.features.history import records, standing, totals
from ratelimit_app.features.history.chart import chart
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.blocks import BLOCKED, NEAR, WOULD_BLOCK
from ratelimit_app.request.caller import Caller, Origin, user_client
from ratelimit_app.rules.rates import parse_period
from ratelimit_app.rules.rule import CHALLENGED, VERIFIED_BROWSER
from ratelimit_app.rules.text import printable
from ratelimit_app.spreadsheet import as_text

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
        return self._row("", sums, are_totals=self._all_rules)

    @cached_property
    def chart(self) -> dict[str, Any]:
        return chart(self._requests, self._seconds, are_totals=self._all_rules)

    @cached_property
    def rules(self) -> list[Row]:
        keys = dict(models.Rule.objects.values_list("name", "pk"))
        counted, idle = totals.by_rule(self._counts), dict.fromkeys(totals.FIGURES, 0)
        names = counted if self.only else {*keys, *counted}
        return _ranked([self._row(n, counted.get(n, idle)) | {"pk": keys.get(n)} for n in names])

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
        near = self._current(NEAR)
        candidates = [*near.order_by("-until")[:_CHECKED], *near[:_CHECKED]]
        return standing.near_limits(candidates, self._runtime)

    def ranking(self, event: str) -> Row:
        return self._top(event, _RANKED) | {"is_whole": True}

    def as_csv(self) -> HttpResponse:
        until = f"{moment(time.time()):%Y-%m-%d-%H%M}"
        name = slugify(" ".join(["rate-limits", self.period, "until", until, *self.only.values()]))
        disposition = f'attachment; filename="{name}.csv"'
        response = HttpResponse("\ufeff", "text/csv; charset=utf-8")  # Excel needs the BOM.
        response["Content-Disposition"] = disposition
        writer = csv.writer(response)
        writer.writerow(["by", "name", *totals.FIGURES])
        tables = {
            "total": [self.total],
            "rule": self.rules,
            "tier": self.tiers,
            "route": self.routes,
        }
        for kind, rows in tables.items():
            for row in rows:
                writer.writerow([kind, as_text(row["name"]), *map(row.get, totals.FIGURES)])
        top = self.ranking(BLOCKED)
        kind = "client (at least)" if top["is_approximate"] else "client"
        writer.writerows([kind, as_text(r.who), "", r.count, ""] for r in top["clients"])
        return response

    def _by(self, label: str) -> list[Row]:
        rows = totals.summed(self._requests, label).items()
        are_totals = self._all_rules
        return _ranked([self._row(name, f, are_totals) for (name,), f in rows if any(f.values())])

    def _row(self, name: str, figures: dict[str, int], are_totals: bool = False) -> Row:
        requests = sum(figures.values()) - (figures["would_block"] if are_totals else 0)
        share = 100 * figures["blocked"] / requests if requests else 0
        return {"name": name, "requests": requests, "share": share, **figures}

    def _top(self, event: str, limit: int) -> Row:
        own = self._records.filter(event=event)
        recorded = own.aggregate(total=Sum("count"))["total"] or 0
        rows = [self.total] if self.only.keys() & {"rule", "route"} else self.rules
        is_approximate = recorded < sum(row[event] for row in rows)
        shared = own.filter(client=_EVERYONE)
        named = records.top_clients(own.exclude(client=_EVERYONE), limit + 1, not self._all_rules)
        found = sorted([*named, *_senders(shared, limit + 1)], key=lambda record: -record.count)
        # Two rules may have refused the same request, so a client keeps its higher count.
        top = list({record.client: record for record in reversed(found)}.values())
        top.sort(key=lambda record: -record.count)
        is_approximate |= len(top) < len(found) or shared.filter(user="", network="").exists()
        return {
            "event": event,
            "clients": top[:limit],
            "has_more": len(top) > limit,
            "is_approximate": is_approximate,
        }

    def _current(self, event: str) -> QuerySet[models.Record]:
        return models.Record.objects.filter(event=event, **self.only)


def _senders(shared: QuerySet[models.Record], limit: int) -> list[models.Record]:
    """The users, and else the addresses, behind the records of a counter that everyone shares."""
    rows: Any = shared.order_by()
    sums = {"total": Sum("count"), "by": Max("rule"), "source": Max("address")}
    users = rows.exclude(user="").values("user", "username")
    others = rows.filter(user="").exclude(network="").values("network")
    senders = []
    for grouped in (users, others):
        for row in grouped.annotate(**sums).order_by("-total")[:limit]:
            record = models.Record(count=int(row["total"]), rule=row["by"], address=row["source"])
            if "user" in row:
                record.user, record.username = row["user"], row["username"]
            record.client = user_client(record.user) if record.user else row["network"]
            record.who = record.username or record.client
            senders.append(record)
    return senders


def _ranked(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (-row["blocked"], -row["requests"], row["name"]))
