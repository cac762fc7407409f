"""Rules that are written in code, and the checks of a `Limiter`."""
