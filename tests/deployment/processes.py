"""Starts a site's processes. Most of a start is imports, so the tests fork where they can.

They fork from a process that has imported only libraries: no settings, and none of this app.
Uvicorn's workers, uWSGI, gevent, Celery, the services and new projects start the usual way.
"""

import gc
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
LIBRARIES = [
    "django.contrib.admin",
    "django.contrib.auth.hashers",
    "django.core.asgi",
    "django.core.management.commands.shell",
    "django.core.wsgi",
    "django.db.backends.postgresql.base",
    "django.db.backends.sqlite3.base",
    "django.db.migrations.executor",
    "django.views.generic",
    "msgspec",
    "psutil",
    "redis",
    "rest_framework.compat",
    "tqdm",
]
_to_forker = None


def start(command, site, stdout, stderr):
    """The process leads a session of its own."""
    environment = site.environment
    if _to_forker and _can_fork(command, environment):
        return Forked(command[2:], environment, site.folder, [stdout.fileno(), stderr.fileno()])
    return subprocess.Popen(
        command,
        env=environment,
        cwd=site.folder,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
    )


def _can_fork(command, environment):
    is_module = command[1] == "-m" and command[2] in ("django", "gunicorn", "uvicorn")
    is_own_site = "SITE_SETTINGS" in environment and environment["PYTHONPATH"] == str(REPOSITORY)
    return is_module and is_own_site and "gevent" not in command


@contextmanager
def forking():
    """Benchmarks stay outside this block, since they measure a start and a worker's memory."""
    global _to_forker
    ours, its = socket.socketpair()
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), "PYTHONUNBUFFERED": "1"}
    environment.pop("DJANGO_SETTINGS_MODULE", None)
    with its:
        forker = subprocess.Popen([sys.executable, "-m", __name__], stdin=its, env=environment)
    with forker, ours:
        _to_forker = ours
        try:
            yield
        finally:
            _to_forker = None


class Forked:
    """What the tests use of `Popen`, for `python -m ARGUMENTS`."""

    def __init__(self, arguments, environment, folder, outputs):
        ours, its = socket.socketpair()
        with its:
            socket.send_fds(_to_forker, [b"."], [its.fileno(), *outputs])
        self._parent = Connection(ours.detach())
        self._parent.send((arguments, environment, folder))
        self.args, self.pid, self.returncode = arguments, self._parent.recv(), None

    def poll(self, timeout=0):
        if self.returncode is None and self._parent.poll(timeout):
            with self._parent:
                self.returncode = self._parent.recv()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _fork_on_request(requests):
    """It returns in each new process, with its arguments, and exits when the tests have ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that nobody need wait for its children.
    while files := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _fork_and_report(*files)
        for file in files:
            os.close(file)
    sys.exit()


def _fork_and_report(to_test, stdout, stderr):
    with Connection(to_test) as test:
        arguments, environment, folder = test.recv()
        if pid := os.fork():
            with suppress(OSError):  # The test may have ended.
                test.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
        os.setsid()
        test.send(os.getpid())
    for number, file in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(file, number)
        os.close(file)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    return arguments


if __name__ == "__main__":
    for library in LIBRARIES:
        import_module(library)
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as requests:
        sys.argv = list(_fork_on_request(requests))
    sys.path[0] = os.getcwd()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
