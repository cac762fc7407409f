"""This process's one `Runtime`."""

import os
import threading
from typing import Any

from django.core.signals import setting_changed
from django.dispatch import receiver

from ratelimit_app.conf import in_tests
from ratelimit_app.process import exits, timing
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.engine import Clock

_runtime: Runtime | None = None
_inherited: list[Runtime | None] = []
_lock = threading.Lock()
_clock = Clock()


def current() -> Runtime:
    """The runtime. It is made on first use, and so after the fork of a preloading server."""
    return _runtime or _make()


def _make() -> Runtime:
    global _runtime
    with _lock:
        if not _runtime:
            _runtime = Runtime(_clock, in_tests())
            if not in_tests():
                exits.call_at_exit(reset)
        return _runtime


def running() -> Runtime | None:
    return _runtime


def reset() -> None:
    global _runtime
    runtime, _runtime = _runtime, None
    if runtime:
        runtime.close()


def catch_up() -> None:
    """Have the batches that wait saved. Call it before reading figures."""
    current().catch_up()


def up_to_date() -> Runtime:
    """The runtime, with the latest figures and edits. It is for pages and commands."""
    runtime = current()
    runtime.catch_up()
    runtime.refresh()
    return runtime


def use_clock(clock: Clock) -> Clock:
    """Start afresh on another clock, and return the one before."""
    global _clock
    before, _clock = _clock, clock
    reset()
    return before


def _prepare_fork() -> None:
    """Finish publishing any edit, so that the child does not inherit a query in progress."""
    if _runtime and not _runtime.in_tests:
        _runtime.keeper.finish_publishing(timing.FORK_SECONDS)


def _forget_parent() -> None:
    global _runtime, _lock
    _inherited.append(_runtime)  # If it were freed, it would close the parent's connections.
    _runtime = None
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_child=_forget_parent)


@receiver(setting_changed)
def _follow_settings(setting: str, **kwargs: Any) -> None:
    if setting in ("RATELIMIT", "CACHES", "TIME_ZONE", "ROOT_URLCONF", "LANGUAGES", "MIDDLEWARE"):
        reset()
