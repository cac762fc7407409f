"""Envoy's rate limit service: `python -m ratelimit_app.envoy`. It needs no Django."""
