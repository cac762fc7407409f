from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from rest_framework.authtoken.models import Token

from project import state
from project.seed import CUSTOMERS
from project.shop.models import Product
from ratelimit_app.models import Rule


def home(request: HttpRequest) -> HttpResponse:
    tokens = Token.objects.filter(user__username__in=CUSTOMERS).order_by("user_id")
    context = {
        "callers": [("anonymous", ""), *tokens.values_list("user__username", "key")],
        "product": Product.objects.first(),
        "rules": Rule.objects.prefetch_related("limits").order_by("name"),
        "on_redis": bool(state.redis_url()),
    }
    response = render(request, "home.html", context)
    response["Content-Security-Policy"] = "default-src 'self'"
    return response
