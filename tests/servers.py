"""Real servers on free loopback ports, for tests and benchmarks."""

import signal
import socket
import subprocess
import tempfile
import time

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
