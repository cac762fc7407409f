"""The same key, as a function and as a kind. `?name=` says whose the request is."""

from django.contrib.auth.models import Group

from ratelimit_app.clients import ClientKind


def team(request):
    return Teams().from_request(request).pk


class Teams(ClientKind):
    model = Group

    def from_request(self, request):
        return Group.objects.get(name=request.GET["name"])
