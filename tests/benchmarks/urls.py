from django.contrib import admin
from django.http import HttpResponse
from django.urls import path
from rest_framework.authentication import TokenAuthentication

from ratelimit_app.throttling import RuleThrottle
from tests.benchmarks import peers


def empty(request):
    return HttpResponse("ok")


async def async_empty(request):
    return HttpResponse("ok")


urlpatterns = [
    path("api/items/", empty),
    path("api/items/<int:number>/", lambda request, number: empty(request)),
    path("api/orders/", peers.drf_view([RuleThrottle], [TokenAuthentication])),
    path("api/unthrottled/", peers.drf_view([], [TokenAuthentication])),
    path("free/", empty),
    path("api/async/", async_empty),
    path("view/", lambda request: peers.chosen_view(request)),
    path("admin/", admin.site.urls),
]
