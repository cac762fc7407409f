"""A view that prefetches. Earlier releases load `urls.py` too, and lack that field."""

from django.urls import path

from ratelimit_app.decorators import limit
from tests.deployment.site import urls

view = limit("600/month", key="global", prefetch=True)(urls.sync_view)
urlpatterns = [*urls.urlpatterns, path("stocked/", view)]
