"""The site with a login whose check takes a while, as hashing a password does."""

import time

from django.contrib.auth.signals import user_login_failed
from django.http import HttpResponse
from django.urls import path

from tests.deployment.site import urls


def sign_in(request):
    time.sleep(0.3)
    if request.POST["password"] == "right":
        return HttpResponse()
    user_login_failed.send(__name__, credentials=request.POST.dict(), request=request)
    return HttpResponse(status=401)


urlpatterns = [path("login/", sign_in, name="login"), *urls.urlpatterns]
