"""A site whose logins have names that tell nothing."""

import json

from django.contrib import admin
from django.contrib.auth import authenticate
from django.http import HttpResponse
from django.urls import path
from rest_framework.authentication import BasicAuthentication
from rest_framework.response import Response
from rest_framework.views import APIView


def check(name, password):
    """As on Healthchecks, `authenticate` is not given the request."""
    return HttpResponse(status=302 if authenticate(username=name, password=password) else 200)


def enter(request):
    return check(request.POST.get("identity"), request.POST.get("password"))


def session(request, team):
    body = json.loads(request.body)
    return check(body["account"]["name"], body["password"])


def confirm(request):
    return check("ada", request.POST["password"])


class Orders(APIView):
    authentication_classes = [BasicAuthentication]

    def post(self, request):
        return Response()


class Tokens(APIView):
    def post(self, request):
        authenticate(request, username=request.data["who"], password=request.data["password"])
        return Response()


urlpatterns = [
    path("admin/", admin.site.urls),
    path("enter/", enter, name="hc-enter"),
    path("teams/<team>/session/", session),
    path("confirm/", confirm),
    path("api/orders/", Orders.as_view()),
    path("api/tokens/", Tokens.as_view()),
]
