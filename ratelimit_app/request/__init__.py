"""Compiling a route, and running it. Nothing here imports a feature or Django."""
