from importlib.util import find_spec

import graphene
from django.contrib import admin
from django.contrib.auth import authenticate
from django.http import HttpResponse
from django.urls import include, path
from graphene_django.views import GraphQLView
from ninja import NinjaAPI
from ninja_extra import NinjaExtraAPI
from ninja_jwt.authentication import JWTAuth
from ninja_jwt.controller import NinjaJWTDefaultController
from oauth2_provider.contrib.rest_framework import OAuth2Authentication, TokenHasScope
from oauth2_provider.decorators import protected_resource
from rest_framework.permissions import IsAuthenticated
from rest_framework_api_key.permissions import BaseHasAPIKey, HasAPIKey, KeyParser
from rest_framework_simplejwt.views import TokenObtainPairView

from project.shop.models import OrganisationKey
from ratelimit_app.views import LimitsView
from tests.site.views import Echo, page


class Scoped(Echo):
    authentication_classes = [OAuth2Authentication]
    permission_classes = [TokenHasScope]
    required_scopes = ["read"]


class BearerKeys(KeyParser):
    keyword = "Bearer"


class HasOrganisationKey(BaseHasAPIKey):
    model = OrganisationKey
    key_parser = BearerKeys()


class Query(graphene.ObjectType):
    login = graphene.Boolean(password=graphene.String())

    def resolve_login(self, info, password):
        return authenticate(info.context, username="ada", password=password) is not None


ninja = NinjaAPI(urls_namespace="oauth")


if find_spec("oauth2_provider.contrib.ninja"):  # Older releases have nothing for Ninja.
    from oauth2_provider.contrib.ninja import HttpOAuth2

    @ninja.get("/oauth", auth=HttpOAuth2())
    def with_oauth(request):
        return "ok"


ninja_jwt = NinjaExtraAPI(urls_namespace="jwt")
ninja_jwt.register_controllers(NinjaJWTDefaultController)


@ninja_jwt.get("/me", auth=JWTAuth())
def with_jwt(request):
    return "ok"


urlpatterns = [
    path("admin/", admin.site.urls),
    path("accounts/", include("allauth.urls")),
    path("_allauth/", include("allauth.headless.urls")),
    path("auth/", include("dj_rest_auth.urls")),
    path("o/", include("oauth2_provider.urls")),
    path("jwt/", TokenObtainPairView.as_view()),
    path("ninja-jwt/", ninja_jwt.urls),
    path("graphql/", GraphQLView.as_view(schema=graphene.Schema(query=Query))),
    path("open/", page),
    path("api/items/", Echo.as_view()),
    path("api/limits/", LimitsView.as_view()),
    path("api/oauth/", Scoped.as_view()),
    path("api/oauth-unthrottled/", Scoped.as_view(throttle_classes=[])),
    path("api/oauth-plain/", protected_resource()(lambda request: HttpResponse(request.body))),
    path("api/ninja/", ninja.urls),
    path("api/key/", Echo.as_view(permission_classes=[HasAPIKey])),
    path("api/key-unthrottled/", Echo.as_view(permission_classes=[HasAPIKey], throttle_classes=[])),
    path(
        "api/bearer-key/", Echo.as_view(permission_classes=[IsAuthenticated | HasOrganisationKey])
    ),
]
