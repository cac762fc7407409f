"""The rulebook that a process follows, and its background jobs."""
