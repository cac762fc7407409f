"""What each rule allowed and blocked."""

from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext_lazy as _

from ratelimit_app import models
from ratelimit_app.admin.notices import notices
from ratelimit_app.core.rates import parse_period
from ratelimit_app.services import history

PERIODS = {"1h": _("Last hour"), "1d": _("Last day"), "1w": _("Last week"), "30d": _("Last month")}


class DashboardAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    class Media:
        css = {"all": ["ratelimit_app/admin.css"]}

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name="ratelimit_app_dashboard_changelist")]

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        period = request.GET.get("period", "")
        period = period if period in PERIODS else "1d"
        counted = history.by_rule(history.since(parse_period(period).seconds))
        keys = dict(models.Rule.objects.values_list("name", "pk"))
        idle = dict.fromkeys(history.FIGURES, 0)
        rows: list[dict[str, Any]] = [
            {"name": name, "pk": keys.get(name), **counted.get(name, idle)}
            for name in sorted({*keys, *counted})
        ]
        context = {
            **self.admin_site.each_context(request),
            "title": _("Rate limits"),
            "opts": self.opts,
            "media": self.media,
            "notices": list(notices(request)),
            "periods": PERIODS,
            "period": period,
            "rules": sorted(rows, key=lambda row: -row["blocked"]),
        }
        request.current_app = self.admin_site.name
        return TemplateResponse(request, "admin/ratelimit_app/dashboard/index.html", context)
