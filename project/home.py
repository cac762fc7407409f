from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from project import state
from project.seed import credentials
from project.shop.models import Product
from ratelimit_app.models import Rule

USER_HINT = "Counted by user, from a token"
HINTS = {
    "anonymous": "Counted by address",
    "wile": "A user who also spends from Acme’s plan",
    "storefront": "An API key that also spends from Acme’s plan",
}


def home(request: HttpRequest) -> HttpResponse:
    callers = {"anonymous": "", **credentials()}
    context = {
        "callers": [(name, header, HINTS.get(name, USER_HINT)) for name, header in callers.items()],
        "product": Product.objects.first(),
        "rules": Rule.objects.prefetch_related("limits").order_by("name"),
        "on_redis": bool(state.redis_url()),
    }
    response = render(request, "home.html", context)
    response["Content-Security-Policy"] = "default-src 'self'"
    return response
