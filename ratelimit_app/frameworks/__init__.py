"""Where Django, DRF, Ninja, WSGI, ASGI, Envoy and plain code call the request path."""
