"""The full lists of blocks and of alerts."""

from datetime import datetime
from typing import Any

from django.contrib import admin
from django.http import HttpRequest, QueryDict
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _

from ratelimit_app import models
from ratelimit_app.admin_base.formats import moment
from ratelimit_app.admin_base.pages import ConsoleAdmin
from ratelimit_app.features.history import links, records, search, totals
from ratelimit_app.features.history.figures import PERIODS
from ratelimit_app.features.history.saving import SavedHistory
from ratelimit_app.features.history.search import client_query
from ratelimit_app.process import runtime
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.rates import parse_period


class _TimedList(ConsoleAdmin):
    """The base of the read-only lists that have a "When" column."""

    list_display_links = None
    show_full_result_count = False

    @admin.display(description=_("When"), ordering="at")
    def when(self, row: Any) -> datetime:
        return moment(row.at)


class PeriodFilter(admin.SimpleListFilter):
    """Filters the list by one of the dashboard's periods."""

    title = _("period")
    parameter_name = "period"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return PERIODS.items()

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        if (period := self.value()) not in PERIODS:
            return queryset
        return queryset.filter(start__gte=totals.beginning(parse_period(period or "").seconds))


class ClientFilter(admin.SimpleListFilter):
    """Filters the list to one client. The value is the query string of that client's page."""

    title = _("client")
    parameter_name = "of"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        query = self.value()
        self.subject = search.from_query(QueryDict(query), runtime.current()) if query else None
        return [(query, self.subject.label if self.subject else _("(none)"))] if query else []

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset & records.about(self.subject) if self.subject else queryset.none()


class RecordAdmin(_TimedList):
    """The list of recorded events: blocks, lockouts and clients near a limit."""

    list_display = ["when", "event", "client_link", "cause", "count", "method", "route", "address"]
    list_filter = [ClientFilter, PeriodFilter, "event", "rule", "tier"]
    search_fields = ["who", "username", "address", "route"]

    @admin.display(description=_("Rule"), ordering="rule")
    def cause(self, record: models.Record) -> str:
        return _("%s (shed under overload)") % record.rule if record.overload else record.rule

    @admin.display(description=_("Client"), ordering="who")
    def client_link(self, record: models.Record) -> str:
        page = self.url_of("dashboard_client")
        return format_html('<a href="{}?{}">{}</a>', page, client_query(record), record.who)


class AlertAdmin(_TimedList):
    """The list of alerts."""

    list_display = ["when", "kind", "translated"]
    list_filter = ["kind"]

    @admin.display(description=_("text"))
    def translated(self, alert: models.Alert) -> str:
        if not (query := links.alert_query(alert)):
            return alert.translated
        page = self.url_of("dashboard_changelist")
        return format_html('<a href="{}?{}">{}</a>', page, query, alert.translated)


def register(site: admin.AdminSite) -> None:
    site.register(models.Alert, AlertAdmin)
    site.register(models.Record, RecordAdmin)


def notices(request: HttpRequest, active: Runtime) -> list[str]:
    return active.feature(SavedHistory).setup_watch.warnings(active.rulebook)
