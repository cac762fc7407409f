"""A page for people, whose shared rate is so small that one visitor is a crowd."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from project.shop.models import Product


def catalogue(request: HttpRequest) -> HttpResponse:
    context = {"products": Product.objects.all(), "has_pass": "ratelimit_pass" in request.COOKIES}
    return render(request, "catalogue.html", context)
