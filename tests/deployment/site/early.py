"""The ASGI application of docs/overload.md."""

from django.core.asgi import get_asgi_application

from ratelimit_app.middleware import EarlyRefusals

application = EarlyRefusals(
    get_asgi_application(), ignoring=["tests.deployment.site.middleware.name_the_worker"]
)
