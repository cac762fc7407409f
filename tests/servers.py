"""Real servers on free loopback ports, for tests and benchmarks."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import redis


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, seconds=15):
    """Return the condition's first true value; fail if none comes in time."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RedisServer:
    """A redis-server of one's own; `options` are its command-line arguments."""

    def __init__(self, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.options = [str(option) for option in options]
        self.client = redis.Redis.from_url(self.url)
        self.folder = tempfile.TemporaryDirectory()
        self.process = None

    def start(self):
        basics = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            ["redis-server", *basics, *self.options],
            cwd=self.folder.name,
            stdout=subprocess.DEVNULL,
        )
        wait_until(lambda: listening(self.port))
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.client.close()
        self.kill()
        self.folder.cleanup()


def postgresql_programs():
    """The folder that holds initdb, which Debian and Homebrew keep off PATH."""
    homes = ["/usr/lib/postgresql/*", "/opt/homebrew/opt/postgresql*", "/usr/local/opt/postgresql*"]
    installed = [path for home in homes for path in glob.glob(f"{home}/bin/initdb")]
    initdb = max(installed, default=shutil.which("initdb"))
    assert initdb, "PostgreSQL is not installed; `make test` installs it"
    return Path(initdb).resolve().parent


class PostgresServer:
    """A throw-away cluster that keeps its data and port through `stop` and `start`."""

    def __init__(self):
        self.port = free_port()
        self.folder = tempfile.TemporaryDirectory()
        # For libpq, and for an entry of Django's DATABASES.
        self.environment = {"PGHOST": "127.0.0.1", "PGPORT": str(self.port), "PGUSER": "postgres"}
        self.database = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": "postgres",
            "HOST": "127.0.0.1",
            "PORT": self.port,
            "USER": "postgres",
        }
        self.running = False
        # PostgreSQL refuses to run as root.
        self.user = "postgres" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.folder.name, self.user)
        self._run(
            "initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"
        )

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log", "log", "--options", options)
        self.running = True
        return self

    def stop(self):
        """Shut down at once, cutting off every client."""
        if self.running:
            self._run("pg_ctl", "stop", "--wait", "--mode", "fast")
            self.running = False

    def _run(self, program, *arguments):
        result = subprocess.run(
            [postgresql_programs() / program, *arguments, "--pgdata", "data"],
            cwd=self.folder.name,
            user=self.user,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.stop()
        self.folder.cleanup()
