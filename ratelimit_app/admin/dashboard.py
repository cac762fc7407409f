"""The console's dashboard, explain and address pages, and the URLs of the client page."""

import json
from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.cache import patch_cache_control
from django.utils.translation import gettext_lazy as _

from ratelimit_app import models
from ratelimit_app.admin.client import ClientPage
from ratelimit_app.admin.client_actions import ClientActions
from ratelimit_app.admin_base.pages import ConsoleAdmin, has_other_clients
from ratelimit_app.callers import tenants
from ratelimit_app.callers.hidden_proxy import Arrival
from ratelimit_app.explain.explanation import explain
from ratelimit_app.explain.imagined import DescribedRequest
from ratelimit_app.features.history.figures import PERIODS, Figures
from ratelimit_app.request.blocks import BLOCKED, WOULD_BLOCK
from ratelimit_app.rules.text import printable

_RULES_LISTED = 25
_ROUTES_LISTED = 15
_RANKINGS = {BLOCKED: _("Most blocked"), WOULD_BLOCK: _("Clients that would be blocked most")}


class DashboardAdmin(ConsoleAdmin):
    """The admin entry that serves the console's pages in place of a model's list and forms."""

    is_open_to_tenants = True

    def get_urls(self) -> list[URLPattern]:
        client = ClientActions(self)
        views = {
            "changelist": self.changelist_view,
            "explain": self.explain_view,
            "address": self.address_view,
            "client": client.show,
            "act": client.act,
        }
        return [
            path(
                "" if name == "changelist" else f"{name}/",
                self.admin_site.admin_view(view, cacheable=name == "explain"),
                name=f"ratelimit_app_dashboard_{name}",
            )
            for name, view in views.items()
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        runtime = self.runtime_for(request)
        if tenants.current():  # The figures are of all tenants together.
            return ClientPage(self).show(request)
        figures = Figures(request.GET, runtime)
        if "csv" in request.GET:
            return figures.as_csv()
        if title := _RANKINGS.get(event := request.GET.get("ranking", "")):
            ranking = {"figures": figures, "periods": PERIODS, "top": figures.ranking(event)}
            return self.page(request, "ranking", title, ranking)
        latency = runtime.engine.store.latency()
        context = {
            "figures": figures,
            "periods": PERIODS,
            "rules": figures.rules if "all" in request.GET else figures.rules[:_RULES_LISTED],
            "routes": figures.routes if "all" in request.GET else figures.routes[:_ROUTES_LISTED],
            "has_rules": models.Rule.objects.exists(),
            "alerts": models.Alert.objects.all()[:3],
            "in_memory": runtime.config.store == "memory" or not runtime.config.enabled,
            "redis_ms": None if latency is None else latency * 1000,
            "near_percent": round(runtime.config.alerts.quota_share * 100),
        }
        return self.page(request, "index", _("Dashboard"), context)

    def explain_view(self, request: HttpRequest) -> HttpResponse:
        runtime = self.runtime_for(request)
        names = ("method", "path", "user", "address", "client")
        sent = request.POST or request.GET  # The form posts, since a header may be secret.
        method, *others = (printable(sent.get(name, "").strip(), 2000) for name in names)
        as_typed = (sent.get(name, "") for name in ("headers", "body"))
        described = DescribedRequest(method or "GET", *others, *as_typed).tidied()
        context: dict[str, Any] = {
            "described": described,
            "explanation": None,
            "error": None,
            "has_other_clients": has_other_clients(),
            "methods": dict.fromkeys(["GET", "POST", "PUT", "PATCH", "DELETE", described.method]),
        }
        if described.url:
            try:
                context["explanation"] = explain(described, runtime)
            except ValueError as error:
                context["error"] = error
        response = self.page(request, "explain", _("Explain a request"), context)
        # Under the admin's usual `no-store`, a browser cannot go back to the answer to a POST.
        patch_cache_control(response, private=True, max_age=0)
        return response

    def address_view(self, request: HttpRequest) -> HttpResponse:
        config = self.runtime_for(request).config
        if tenants.current():
            raise PermissionDenied
        arrival = Arrival(request.META, config.proxies)
        context = {
            "arrival": arrival,
            "proxies": config.proxies,
            "trusted": json.dumps(config.proxies.hops or config.proxies.listed or 0),
            "finding": arrival.finding(),
        }
        return self.page(request, "address", _("Your address"), context)
