from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from project import state
from project.seed import credentials
from project.shop.models import Product
from ratelimit_app.models import Rule

USER_HINT = "Counted by user, from a token"
HINTS = {
    "anonymous": "Counted by address",
    "wile": "A user who also spends from Acme’s plan, whose page in the admin shows a top-up",
    "storefront": "An API key that also spends from Acme’s plan",
}


def what_counts(rule: Rule) -> str:
    if isinstance(rule.count, list):
        return f"only {', '.join(map(str, rule.count))} responses count"
    if rule.count == "failed_logins":
        return "only failed logins count"
    return "" if rule.unit == "requests" else rule.unit


def home(request: HttpRequest) -> HttpResponse:
    callers = {"anonymous": "", **credentials()}
    rules = list(Rule.objects.prefetch_related("limits").order_by("name"))
    for rule in rules:
        rule.counts = what_counts(rule)
    context = {
        "callers": [(name, header, HINTS.get(name, USER_HINT)) for name, header in callers.items()],
        "product": Product.objects.first(),
        "rules": rules,
        "on_redis": bool(state.redis_url()),
    }
    response = render(request, "home.html", context)
    response["Content-Security-Policy"] = "default-src 'self'"
    return response
