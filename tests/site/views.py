from django.http import HttpResponse
from rest_framework import permissions, viewsets
from rest_framework.decorators import action
from rest_framework.response import Response
from rest_framework.views import APIView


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


class SkipsThrottles(Echo):
    def get_throttles(self):
        return []


class SkipsChecks(Echo):
    def initial(self, request, *args, **kwargs):
        self.format_kwarg = None
