"""All work that runs off the request path. Every thread of the limiter is a `Job`."""

import logging
import sys
import threading
import time
from asyncio import CancelledError
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

logger = logging.getLogger("ratelimit_app")

Work = Callable[[], bool | None]  # It returns False if there was nothing to do.
_STOP_SECONDS = 2
_LEAST_PAUSE_WITHOUT_THREAD = 1  # Requests then do the work, and should not do it often.


class Background:
    """One process's jobs. `after_turn` cleans up on a job's own thread."""

    def __init__(self, after_turn: Callable[[], None] = lambda: None) -> None:
        self.after_turn = after_turn
        self.around_work: Callable[[], AbstractContextManager[object]] = nullcontext
        self.jobs: list[Job] = []
        self.lacks_threads = False

    def add(
        self,
        name: str,
        work: Work,
        pause: float,
        expected: tuple[type[Exception], ...] = (),
        is_needed: Callable[[], bool] = lambda: True,
    ) -> "Job":
        """Add a job, without starting it. `expected` errors are logged without a traceback.

        Its thread ends after a turn that has begun with `is_needed` false. It can be started again.
        """
        self.jobs.append(job := Job(self, name, work, pause, expected, is_needed))
        return job

    def run_jobs_without_threads(self) -> None:
        """Take the turns that are due. Requests call this where the server allows no threads."""
        for job in self.jobs:
            if job.is_due_without_thread():
                job.run()

    def note_no_thread(self, reason: object) -> None:
        is_exiting = not threading.main_thread().is_alive()  # Python may then refuse any thread.
        if not self.lacks_threads and not is_exiting:
            logger.warning(
                "This server does not let the rate limiter start threads (%s). Requests will do "
                "its background work, which slows some of them. Allow threads; in uWSGI, set "
                "enable-threads.",
                reason,
            )
        self.lacks_threads = True

    def stop(self) -> None:
        for job in self.jobs:
            job.stop()
        deadline = time.monotonic() + _STOP_SECONDS
        for job in self.jobs:
            job.join(deadline - time.monotonic())


@dataclass(eq=False)
class Job:
    """Work that is done in turns, with a pause between them. No error ends it."""

    _background: Background
    name: str
    _work: Work
    _pause: float
    _expected: tuple[type[Exception], ...]
    _is_needed: Callable[[], bool]

    def __post_init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._started = threading.Lock()
        self._is_stopped = False
        self._is_failing = False
        self._lacks_thread = False
        self._in_turn = threading.Lock()
        self._turn_ended = threading.Condition()
        self._turns_begun = self._turns_ended = 0
        self._ended_at = float("-inf")
        # Releasing it ends the pause. Unlike an Event, that is safe in a finalizer.
        self._asleep = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._in_turn.locked()

    def start(self) -> None:
        """Take a turn now, on a new thread, unless the job has its thread already."""
        if self._is_stopped or not self._started.acquire(blocking=False):
            return
        self.wake()
        thread = threading.Thread(target=self._repeat, name=f"ratelimit-{self.name}", daemon=True)
        try:
            # uWSGI would let the thread start, and then run it only during requests.
            if not getattr(sys.modules.get("uwsgi"), "has_threads", True):
                raise RuntimeError("uWSGI has them switched off")
            thread.start()
            self._thread = thread
        except RuntimeError as error:
            self._lacks_thread = True
            self._background.note_no_thread(error)

    def wake(self) -> None:
        """End the pause of a job that has started. This never blocks."""
        self._ended_at = float("-inf")
        with suppress(RuntimeError):  # It has been woken already.
            self._asleep.release()

    def run_soon(self) -> None:
        """Have a turn taken now: on the job's thread, or on this one if it has none."""
        self.wake()
        self.start()
        if self._lacks_thread or self._is_stopped:
            self.run()

    def run_and_wait(self, timeout: float) -> bool:
        """Have a whole new turn taken. False if it fails, or outlasts `timeout` seconds."""
        wanted = self._turns_begun + 1
        self.run_soon()
        with self._turn_ended:
            has_ended = self._turn_ended.wait_for(lambda: self._turns_ended >= wanted, timeout)
        return has_ended and not self._is_failing

    def run(self) -> None:
        """Take one turn on the calling thread. A run of failures is logged once."""
        with self._in_turn:
            self._turns_begun += 1
            self._attempt(self._work)
            self._ended_at = time.monotonic()
            with self._turn_ended:
                self._turns_ended += 1
                self._turn_ended.notify_all()

    def is_due_without_thread(self) -> bool:
        pause = max(self._pause, _LEAST_PAUSE_WITHOUT_THREAD)
        is_waiting = self._lacks_thread and not self.is_busy and self._is_needed()
        return is_waiting and time.monotonic() - self._ended_at >= pause

    def stop(self) -> None:
        self._is_stopped = True
        self.wake()

    def abandon(self) -> None:
        """Stop the job, and have nothing wait for its thread."""
        self.stop()
        self._thread = None

    def join(self, timeout: float) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(max(0, timeout))

    def _repeat(self) -> None:
        while True:
            self._asleep.acquire(timeout=self._pause)
            if self._is_stopped:
                return
            is_last = not self._is_needed()
            self.run()
            self._attempt(self._background.after_turn, is_turn=False)
            if is_last:
                self._started.release()
                # Whoever has asked for a turn meanwhile has found this thread, and started none.
                is_wanted = self._is_needed() or not self._asleep.locked()
                if not (is_wanted and self._started.acquire(blocking=False)):
                    return

    def _attempt(self, work: Work, is_turn: bool = True) -> None:
        try:
            with self._background.around_work():
                if work() is not False and is_turn:
                    self._is_failing = False
        except (Exception, SystemExit, CancelledError) as error:  # A site's hook may raise any.
            if not self._is_failing:
                is_expected = isinstance(error, self._expected)
                logger.log(
                    logging.WARNING if is_expected else logging.ERROR,
                    "The background job %r failed, and will keep trying: %s",
                    self.name,
                    error,
                    exc_info=not is_expected,
                )
            self._is_failing = True
