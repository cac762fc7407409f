"""The Usage page, and the charts of usage on a client's page."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from datetime import date, timedelta
from itertools import islice
from typing import Any

from asgiref.sync import sync_to_async
from django.contrib import admin
from django.core.handlers.asgi import ASGIRequest
from django.db.models import Count, Sum
from django.http import HttpRequest, StreamingHttpResponse
from django.urls import URLPattern, path
from django.utils.http import urlencode
from django.utils.text import slugify
from django.utils.translation import gettext_lazy as _

from ratelimit_app.admin_base.pages import ConsoleAdmin
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.usage import reading
from ratelimit_app.features.usage.models import DailyUsage, Usage
from ratelimit_app.models.database import primary
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.clients import ClientId
from ratelimit_app.rules.text import printable

_PERIODS = {reading.CURRENT: _("Current month"), reading.PREVIOUS: _("Previous month")}
_HEAVIEST = 20
_MOST_TABLES = 10
_CHARTED_DAYS = 31
_LINES_A_CHUNK = 500


class UsageAdmin(ConsoleAdmin):
    """The admin entry that serves the Usage page in place of a model's list and forms."""

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name="ratelimit_app_usage_changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        runtime = self.runtime_for(request)
        is_previous = request.GET.get("period") == reading.PREVIOUS
        period = reading.PREVIOUS if is_previous else reading.CURRENT
        only = {n: printable(request.GET[n]) for n in ("rule", "tier") if request.GET.get(n)}
        if "csv" in request.GET:
            month = reading.today(runtime).replace(day=1) - timedelta(days=1 if is_previous else 0)
            name = slugify(" ".join(["usage", f"{month:%Y-%m}", *only.values()]))
            return _export(request, reading.rows(runtime, reading.Span(period), **only), name)

        rule_names = reading.RuleNames(runtime)
        months = reading.months(period, runtime)
        groups = months.order_by().values("rule", "unit", "tier")
        totals: list[Any] = list(
            groups.annotate(
                clients=Count("pk"),
                total=Sum("used"),
                over=Sum("overage"),
                from_grants=Sum("granted"),
            )
        )
        shown = [row for row in totals if only.items() <= row.items()]
        for row in shown:
            row["name"] = rule_names[row["rule"]]
            row["query"] = urlencode({"period": period, "rule": row["rule"], "tier": row["tier"]})
        shown.sort(key=lambda row: (row["name"], row["unit"], -row["total"]))
        accounts = list(dict.fromkeys((row["rule"], row["unit"]) for row in shown))
        context: dict[str, Any] = {
            "period": period,
            "periods": _PERIODS,
            "only": only,
            "rules": sorted({(rule_names[row["rule"]], row["rule"]) for row in totals}),
            "tiers": sorted({row["tier"] for row in totals}),
            "totals": shown,
            "has_overage": any(row["over"] for row in shown),
            "has_granted": any(row["from_grants"] for row in shown),
            "heaviest": [
                {
                    "rule": rule_names[rule],
                    "unit": unit,
                    "rows": _heaviest(months.filter(**only).filter(rule=rule, unit=unit), runtime),
                    "clients": sum(
                        r["clients"] for r in shown if (r["rule"], r["unit"]) == (rule, unit)
                    ),
                }
                for rule, unit in accounts[:_MOST_TABLES]
            ],
            "more_rules": len(accounts[_MOST_TABLES:]),
        }
        context["columns"] = 5 + context["has_overage"] + context["has_granted"]
        return self.page(request, "usage", _("Usage"), context)


def charts(subject: Subject, runtime: Runtime) -> list[dict[str, Any]]:
    """For each rule that the subject has used lately, a bar for each day."""
    today = reading.today(runtime)
    rule_names = reading.RuleNames(runtime)
    days = [today - timedelta(days=back) for back in reversed(range(_CHARTED_DAYS))]
    own = DailyUsage.objects.using(primary()).filter(client__in=subject.clients, day__gte=days[0])
    used: defaultdict[tuple[str, str], dict[date, int]] = defaultdict(dict)
    for rule, unit, day, units in own.exclude(used=0).values_list("rule", "unit", "day", "used"):
        used[rule, unit][day] = used[rule, unit].get(day, 0) + units
    months = reading.months(reading.CURRENT, runtime).filter(client__in=subject.clients)
    running = {(row.rule, row.unit): row for row in months}
    return [
        {
            "rule": rule_names[rule],
            "unit": unit,
            "month": (month := running.get((rule, unit))),
            "last_day": month and month.end - timedelta(days=1),
            "peak": (peak := max(1, *by_day.values())),
            "width": len(days) * 10,
            "ticks": [days[0], days[len(days) // 2], today],
            "bars": [
                _bar(n, day, by_day[day], peak) for n, day in enumerate(days) if day in by_day
            ],
        }
        for (rule, unit), by_day in sorted(used.items())
    ]


def _bar(place: int, day: date, used: int, peak: int) -> dict[str, Any]:
    """One day's bar in a chart. Its geometry is text, so that it is not localised."""
    height = max(0.6, 100 * used / peak)
    geometry = {"x": str(place * 10 + 1), "y": f"{100 - height:.2f}", "height": f"{height:.2f}"}
    return {"day": day, "used": used, **geometry}


def _heaviest(months: Any, runtime: Runtime) -> list[dict[str, Any]]:
    rows = list(months.order_by("-used")[:_HEAVIEST])
    names = reading.names([ClientId.parse(row.owner) for row in rows], runtime)
    return [
        {
            "row": row,
            "name": names.get(ClientId.parse(row.owner)),
            "query": urlencode({"id": row.owner, "client": row.client}),
            "share": row.quota and 100 * (row.used - row.granted) // row.quota,
            "last_day": row.end - timedelta(days=1),
        }
        for row in rows
    ]


def _export(request: HttpRequest, rows: Iterator[reading.UsageRow], name: str) -> Any:
    def chunks() -> Iterator[str]:
        yield "\ufeff"  # Excel needs it.
        lines = reading.as_csv(rows)
        while some := list(islice(lines, _LINES_A_CHUNK)):
            yield "".join(f"{line}\r\n" for line in some)

    async def async_chunks(source: Iterator[str]) -> AsyncIterator[str]:
        while chunk := await sync_to_async(lambda: next(source, ""))():
            yield chunk

    # Given the other kind of iterator, Django would first read all of it into memory.
    body = async_chunks(chunks()) if isinstance(request, ASGIRequest) else chunks()
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return StreamingHttpResponse(body, "text/csv; charset=utf-8", headers=headers)


def register(site: admin.AdminSite) -> None:
    site.register(Usage, UsageAdmin)
