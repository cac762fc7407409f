from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from rest_framework import authentication, permissions, viewsets
from rest_framework.decorators import action
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimit_app import api


def page(request, **kwargs):
    return HttpResponse("page")


async def async_page(request):
    return HttpResponse("page")


class Items(viewsets.ViewSet):
    throttle_scope = None

    def list(self, request, format=None):  # noqa: A002
        return Response([])

    def retrieve(self, request, pk, format=None):  # noqa: A002
        return Response({"pk": pk})

    def create(self, request):
        return Response(request.data, status=201)

    @action(detail=False, throttle_scope="exports")
    def export(self, request):
        return Response([])


class Echo(APIView):
    def get(self, request):
        return Response({"user": str(request.user)})

    def post(self, request):
        return Response({"user": str(request.user), "data": request.data}, status=201)


class Private(Echo):
    permission_classes = [permissions.IsAuthenticated]


class Basic(Private):
    authentication_classes = [authentication.BasicAuthentication]


class SkipsThrottles(Echo):
    def get_throttles(self):
        return []


class SkipsChecks(Echo):
    def initial(self, request, *args, **kwargs):
        self.format_kwarg = None


def body(request):
    """What the view can still read."""
    if request.content_type == "multipart/form-data":
        return JsonResponse({name: file.size for name, file in request.FILES.items()})
    return HttpResponse(request.body)


class Upload(APIView):
    def post(self, request):
        return Response({name: file.size for name, file in request.FILES.items()})


def bulk(request):
    api.charge(request, int(request.GET["n"]))
    return HttpResponse("done")


async def async_bulk(request):
    await api.acharge(request, int(request.GET["n"]))
    return HttpResponse("done")


class Bulk(APIView):
    def get(self, request):
        api.charge(request, int(request.GET["n"]))
        return Response("done")


def stream(request):
    return StreamingHttpResponse(iter(["a", "b"]))


def broken(request):
    raise RuntimeError("broken")


def with_status(request, status):
    return HttpResponse(status=status)


class DrfDefaults(Private):
    """With the session first, DRF answers bad credentials with 403."""

    authentication_classes = [
        authentication.SessionAuthentication,
        authentication.BasicAuthentication,
    ]
