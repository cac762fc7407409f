"""How a process learns that it is about to end, so that it can save its last counts."""

import atexit
import multiprocessing
import os
import sys
from collections.abc import Callable
from importlib import import_module
from multiprocessing.util import Finalize

_imported_in = os.getpid()
_serving_in: int | None = None


def call_at_exit(close: Callable[[], None]) -> None:
    """Arrange for `close` to be called, perhaps twice, if this process gives notice of its end."""
    pid = os.getpid()

    def close_here(**kwargs: object) -> None:
        if os.getpid() == pid:  # A child inherits the hooks, but not what they are to close.
            close()

    atexit.register(close_here)
    # These children leave through `os._exit`, which skips `atexit`.
    if _is_celery_child():
        import_module("celery.signals").worker_process_shutdown.connect(close_here, weak=False)
    elif _is_multiprocessing_child():
        Finalize(None, close_here, exitpriority=0)


def note_serving() -> None:
    """Note that this process is a web server's worker, which runs exit hooks even if forked."""
    global _serving_in
    _serving_in = os.getpid()


def is_serving() -> bool:
    return os.getpid() == _serving_in


def gives_notice() -> bool:
    """Whether a hook is called when this process ends. In a plain forked child, none is."""
    if is_serving() or _is_celery_child() or _is_multiprocessing_child():
        return True
    return os.getpid() == _imported_in and not _is_rq_job()


def _is_multiprocessing_child() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and parent.pid == os.getppid()


def _is_celery_child() -> bool:
    celery = sys.modules.get("celery.utils.log")
    return celery is not None and celery.current_process_index() is not None


def _is_rq_job() -> bool:
    # RQ forks for each job, and the job may be the first to import this module.
    rq = sys.modules.get("rq")
    return rq is not None and rq.get_current_job() is not None
