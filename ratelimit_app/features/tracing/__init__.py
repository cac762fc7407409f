"""Tracing: what the limiter says to OpenTelemetry."""
