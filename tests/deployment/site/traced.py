"""The site under OpenTelemetry's own instrumentations. `/spans/` gives the spans so far."""

from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from opentelemetry import trace
from opentelemetry.instrumentation.django import DjangoInstrumentor
from opentelemetry.instrumentation.redis import RedisInstrumentor
from opentelemetry.instrumentation.sqlite3 import SQLite3Instrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
for instrumentor in (DjangoInstrumentor, RedisInstrumentor, SQLite3Instrumentor):
    instrumentor().instrument()
wsgi, asgi = get_wsgi_application(), get_asgi_application()


def spans(request):
    roots = (span for span in exporter.get_finished_spans() if span.parent is None)
    return JsonResponse([[span.name, dict(span.attributes)] for span in roots], safe=False)


def add_route():
    from django.urls import path

    from tests.deployment.site.urls import urlpatterns

    urlpatterns.append(path("spans/", spans))


add_route()
