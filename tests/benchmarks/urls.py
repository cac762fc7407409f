from django.contrib import admin
from django.http import HttpResponse
from django.urls import path

from tests.benchmarks import peers


def empty(request):
    return HttpResponse("ok")


async def async_empty(request):
    return HttpResponse("ok")


urlpatterns = [
    path("api/items/", empty),
    path("api/items/<int:number>/", lambda request, number: empty(request)),
    path("free/", empty),
    path("api/async/", async_empty),
    path("view/", lambda request: peers.chosen_view(request)),
    path("admin/", admin.site.urls),
]
