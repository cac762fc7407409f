"""A CMS serves all its pages from one route, so a rule's path names a page and not a route."""

from types import ModuleType

import pytest
from django.http import HttpResponse
from django.urls import include, path, re_path

from ratelimit_app.features.coverage.paths import path_mistakes
from ratelimit_app.frameworks.django.coverage import site_routes

CATCH_ALLS = [
    r"^((?:[\w\-]+/)*)$",  # Wagtail
    r"^([\w\-/]*)$",  # Wagtail, without trailing slashes
    r"^(?P<page>(?:[\w\-]+/)*)$",
    r"^(?P<page>.*)$",
]


def view(request, *args, **kwargs):
    return HttpResponse()


@pytest.fixture(params=CATCH_ALLS)
def pages_under(request, settings):
    def mount(prefix):
        urls = ModuleType("urls")
        urls.urlpatterns = [
            path("api/orders/<int:pk>/", view),
            re_path(r"^years/(\d{4})/$", view),
            path(prefix, include([re_path(request.param, view)])),
        ]
        settings.ROOT_URLCONF = urls
        return site_routes()

    return mount


@pytest.mark.parametrize("prefix", ["", "pages/"])
def test_a_page_is_not_doubted(pages_under, prefix):
    routes = pages_under(prefix)
    pages = [f"/{prefix}{page}" for page in ("", "**", "faq/**", "blog/one/", "blog/*/")]
    assert path_mistakes(pages, routes) == []
    assert [route.pattern for route in routes[1:]] == ["/years/*/", f"/{prefix}**"]


@pytest.mark.parametrize(
    ("typed", "fix"), [("/apii/**", "/api/**"), ("/api/orders/7/", "/api/orders/*/")]
)
def test_a_slip_is_still_found(pages_under, typed, fix):
    assert [each.fix for each in path_mistakes([typed], pages_under(""))] == [fix]
