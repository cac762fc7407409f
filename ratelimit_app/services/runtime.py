"""This process's one `Runtime`."""

import atexit
import os
import sys
import threading
from typing import Any

from django.core.signals import setting_changed
from django.dispatch import receiver

from ratelimit_app.engine.engine import Clock
from ratelimit_app.services.process import LiveRuntime, Runtime, RuntimeInTests

_runtime: Runtime | None = None
_lock = threading.Lock()
_clock = Clock()


def current() -> Runtime:
    """Made on first use, and so after the fork of a preloading server."""
    global _runtime
    if _runtime is None:
        with _lock:
            _runtime = _runtime or (RuntimeInTests if in_tests() else LiveRuntime)(_clock)
    return _runtime


def running() -> Runtime | None:
    return _runtime


@atexit.register
def reset() -> None:
    global _runtime
    runtime, _runtime = _runtime, None
    if runtime:
        runtime.close()


def catch_up() -> None:
    """Call before reading history. In tests, no thread has saved the last request's counts."""
    if isinstance(_runtime, RuntimeInTests):
        _runtime.catch_up()


def up_to_date() -> Runtime:
    """For pages and commands, which must show an edit that was saved a moment ago."""
    runtime = current()
    catch_up()
    runtime.refresh()
    return runtime


def use_clock(clock: Clock) -> Clock:
    """Start afresh on another clock, and return the one before."""
    global _clock
    before, _clock = _clock, clock
    reset()
    return before


def _forget_parent() -> None:
    global _runtime, _lock
    _runtime, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


@receiver(setting_changed)
def _follow_settings(setting: str, **kwargs: Any) -> None:
    if setting in ("RATELIMIT", "CACHES", "TIME_ZONE", "ROOT_URLCONF", "LANGUAGES", "MIDDLEWARE"):
        reset()


def in_tests() -> bool:
    """Whether `setup_test_environment` is in effect, as under Django's runner and pytest-django."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")
