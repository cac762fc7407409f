"""Rules in these tests cover `/limited/**`; nothing covers the other paths."""

import asyncio
import threading
import time

from django.contrib import admin
from django.contrib.auth import authenticate, get_user_model, login
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path
from django.views.decorators.cache import cache_control
from rest_framework.authentication import TokenAuthentication
from rest_framework.authtoken.models import Token
from rest_framework.decorators import api_view, authentication_classes, throttle_classes
from rest_framework.response import Response
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSet

from ratelimit_app.decorators import limit
from ratelimit_app.throttling import RuleThrottle


def sync_view(request):
    return HttpResponse("ok")


async def async_view(request):
    return HttpResponse("ok")


class OrderViewSet(ViewSet):
    authentication_classes = [TokenAuthentication]
    throttle_classes = [RuleThrottle]

    def list(self, request):
        return Response([])


class Me(APIView):
    authentication_classes = [TokenAuthentication]

    def get(self, request):
        return Response(request.user.get_username())


def sign_up(request, username):
    """Make a user, and answer with both a session and a token for them."""
    user = get_user_model().objects.create_user(username)
    login(request, user)
    return JsonResponse({"token": Token.objects.create(user=user).key})


def our_threads(request):
    names = (thread.name for thread in threading.enumerate())
    return JsonResponse([name for name in names if name.startswith("ratelimit-")], safe=False)


urlpatterns = [
    path("admin/", admin.site.urls),
    path("threads/", our_threads),
    path("sign-up/<username>/", sign_up),
    path("open/", async_view),
    path("me/", Me.as_view()),
    path("limited/sync/", sync_view),
    path("limited/async/", async_view),
    path("limited/orders/", OrderViewSet.as_view({"get": "list"}, basename="order")),
]


async def async_stream(request):
    async def parts():
        while True:
            yield b"part\n"
            await asyncio.sleep(0.02)

    return StreamingHttpResponse(parts())


def sync_stream(request):
    return StreamingHttpResponse(time.sleep(0.02) or b"part\n" for _ in range(3000))


async def started(request):
    """Says when it began, and then takes as long as it is asked to."""
    now = time.time()
    await asyncio.sleep(float(request.GET.get("seconds", 0)))
    return JsonResponse({"started": now})


def guess(request):
    user = authenticate(request, username="ada", password="wrong")
    return HttpResponse(status=200 if user else 401)


urlpatterns += [
    path("limited/guess/", guess),
    path("public/", cache_control(public=True, max_age=60)(limit("1/hour", key="ip")(sync_view))),
    path("limited/async-stream/", async_stream),
    path("limited/sync-stream/", sync_stream),
    path("limited/started/", started),
]


@api_view()
@authentication_classes([TokenAuthentication])
@throttle_classes([RuleThrottle])
def waiting(request):
    time.sleep(float(request.GET.get("seconds", 0.1)))
    return Response("ok")


@api_view()
@authentication_classes([TokenAuthentication])
@throttle_classes([RuleThrottle])
def computing(request):
    ends = time.thread_time() + 0.1
    while time.thread_time() < ends:
        sum(range(5000))
    return Response("ok")


connections = asyncio.Semaphore(4)


async def scarce(request):
    async with connections:
        await asyncio.sleep(float(request.GET.get("seconds", 0.1)))
    return HttpResponse("ok")


urlpatterns += [
    path("limited/waiting/", waiting),
    path("limited/slow/", waiting),
    path("limited/computing/", computing),
    path("limited/scarce/", scarce),
    path("limited/upload/", lambda request: HttpResponse(request.body)),
]
