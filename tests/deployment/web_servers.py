"""Real web servers for a `Site`, on free loopback ports. Each is a context manager."""

import contextlib
import glob
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.deployment.processes import start
from tests.servers import free_port, listening, wait_until


def http_client(url, transport=None, **options):
    # Nothing here speaks TLS, and loading the certificate store is most of a client's cost.
    transport = httpx.HTTPTransport(
        verify=False, limits=httpx.Limits(keepalive_expiry=60), **(transport or {})
    )
    return httpx.Client(base_url=url, transport=transport, trust_env=False, timeout=30, **options)


class WebServer:
    """A subclass gives `command`. The server's output is shown when a test fails."""

    workers = 1
    transport = {}

    def __init__(self, site, port=None):
        self.site = site
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.clients = contextlib.ExitStack()

    def command(self):
        raise NotImplementedError

    def wait_until_ready(self):
        self.client_per_worker()

    def client(self, address=None, **options):
        """A client that keeps its connection, and so its worker. `address` is where it is from."""
        transport = {**self.transport, "local_address": address}
        return self.clients.enter_context(http_client(self.url, transport, **options))

    def client_per_worker(self, **options):
        found = {}

        def reached_all():
            assert self.process.poll() is None, "the server has exited"
            client = self.client(**options)
            with contextlib.suppress(httpx.ConnectError):
                worker = client.get("/open/").raise_for_status().headers.get("X-Worker")
                if found.setdefault(worker, client) is not client:
                    client.close()
            return len(found) == self.workers

        wait_until(reached_all, seconds=60)
        return list(found.values())

    def flood(self, path, requests, at_once=32, **options):
        """Send requests over `at_once` connections that reach every worker; return responses."""
        clients = self.client_per_worker(**options)
        clients += [self.client(**options) for _ in range(at_once - len(clients))]

        def send_share(index):
            return [clients[index].get(path) for _ in range(index, requests, at_once)]

        with ThreadPoolExecutor(at_once) as pool:
            return [each for share in pool.map(send_share, range(at_once)) for each in share]

    def stop(self):
        """Stop gracefully, as a deployment does."""
        self.clients.close()
        self.process.terminate()
        self.process.wait(timeout=30)

    def kill(self):
        self.clients.close()
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def output(self):
        return self.log.read_text()

    def __enter__(self):
        self.log = self.site.folder / f"{type(self).__name__}-{self.port}.log"
        with self.log.open("w") as log:
            self.process = start(self.command(), self.site, log, log)
        try:
            self.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.kill()
        print(self.output(), end="")


class Gunicorn(WebServer):
    workers = 2
    threads = 8  # With 1, gunicorn uses its sync workers.

    def address(self):
        return f"127.0.0.1:{self.port}"

    def command(self):
        return [
            *(sys.executable, "-m", "gunicorn", "django.core.wsgi:get_wsgi_application()"),
            *("--bind", self.address(), "--workers", str(self.workers)),
            *("--threads", str(self.threads)),
            *("--preload", "--keep-alive", "60", "--no-control-socket"),
        ]


class Uvicorn(WebServer):
    workers = 2
    application = ("django.core.asgi:get_asgi_application", "--factory")

    def command(self):
        return [
            *(sys.executable, "-m", "uvicorn", *self.application),
            *("--port", str(self.port), "--workers", str(self.workers)),
            *("--timeout-keep-alive", "60", "--lifespan", "off", "--no-access-log"),
            # Left on, uvicorn itself would believe X-Forwarded-For from loopback.
            "--no-proxy-headers",
        ]


class UvicornWithEarlyRefusals(Uvicorn):
    application = ("tests.deployment.site.early:application",)


class ServerWith(WebServer):
    """Runs the application that it is given, with further command-line options."""

    workers = 2

    def __init__(self, site, application, *options):
        super().__init__(site)
        self.address = f"127.0.0.1:{self.port}"
        self.application = application
        self.options = options


class GunicornWith(ServerWith):
    def command(self):
        return [
            *(sys.executable, "-m", "gunicorn", self.application, "--bind", self.address),
            *("--workers", str(self.workers), "--no-control-socket", *self.options),
        ]

    def stop(self):
        """A worker that is just booting loses gunicorn's SIGTERM, and so needs a second one."""
        self.clients.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=5)
        if self.process.returncode is None:
            for worker in psutil.Process(self.process.pid).children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.terminate()
        self.process.wait(timeout=30)


class UvicornWith(ServerWith):
    def command(self):
        return [
            *(sys.executable, "-m", "uvicorn", self.application, "--port", str(self.port)),
            *("--workers", str(self.workers), "--lifespan", "off", "--no-proxy-headers"),
            *("--log-level", "warning", *self.options),
        ]


class Daphne(ServerWith):
    workers = 1

    def command(self):
        return [sys.executable, "-m", "daphne", "-p", str(self.port), "-v0", self.application]


class Uwsgi(ServerWith):
    socket = "--http-socket"

    def command(self):
        return [
            *(Path(sysconfig.get_path("scripts"), "pyuwsgi"), "--module", self.application),
            *(self.socket, self.address, "--master", "--processes", str(self.workers)),
            # Left alone, uWSGI would reload on SIGTERM.
            *("--hook-master-start", "unix_signal:15 gracefully_kill_them_all"),
            *("--need-app", "--disable-logging", *self.options),
        ]


class Granian(ServerWith):
    def command(self):
        return [
            *(sys.executable, "-m", "granian", "--interface", "wsgi", "--port", str(self.port)),
            *("--workers", str(self.workers), "--blocking-threads", "4"),
            *(*self.options, self.application),
        ]


class CeleryWorker(ServerWith):
    """It serves no HTTP, but starts and stops as the others do."""

    def command(self):
        return [
            *(sys.executable, "-m", "celery", "--app", self.application, "worker"),
            *("--pool", "prefork", "--loglevel", "INFO", "--without-mingle", "--without-gossip"),
            *self.options,
        ]

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, "the worker has exited"
            return " ready." in self.output()

        wait_until(is_ready, seconds=60)


class Runserver(WebServer):
    def command(self):
        return [sys.executable, "-m", "django", "runserver", f"127.0.0.1:{self.port}"]


class GunicornOnUnixSocket(Gunicorn):
    def __init__(self, site):
        super().__init__(site)
        # pytest's own folders can be too deep for a socket's path.
        self.socket_folder = tempfile.TemporaryDirectory()
        socket = Path(self.socket_folder.name, "gunicorn")
        socket.parent.chmod(0o755)
        self.transport = {"uds": str(socket)}

    def address(self):
        return f"unix:{self.transport['uds']}"

    def __exit__(self, *exc_info):
        super().__exit__()
        self.socket_folder.cleanup()


NGINX_CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events { worker_connections 4096; }
http {
    access_log off;
    client_body_temp_path .;
    fastcgi_temp_path .;
    proxy_temp_path .;
    scgi_temp_path .;
    uwsgi_temp_path .;
    proxy_cache_path cache keys_zone=pages:1m;
    server {
        listen 127.0.0.1:%(port)s;
        location / {
            %(location)s
        }
    }
}
"""


class Nginx(WebServer):
    """A proxy in front of a running gunicorn. With no `forwarded_for`, it sets no such header."""

    def __init__(self, upstream, forwarded_for="$proxy_add_x_forwarded_for", caches=False):
        super().__init__(upstream.site)
        self.folder = self.site.folder / f"nginx-{self.port}"
        self.folder.mkdir()
        more = f'proxy_set_header X-Forwarded-For "{forwarded_for}";' if forwarded_for else ""
        more += " proxy_cache pages;" if caches else ""
        values = {"port": self.port, "location": self.location(upstream, more)}
        (self.folder / "nginx.conf").write_text(NGINX_CONFIGURATION % values)

    def location(self, upstream, more):
        headers = 'proxy_set_header Host $host; proxy_set_header X-Request-Start "t=${msec}";'
        return f"proxy_pass http://{upstream.address()}; {headers} {more}"

    def command(self):
        nginx = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
        assert nginx, "nginx is not installed; `make test` installs it"
        return [nginx, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]


class UwsgiBehindNginx(Uwsgi):
    socket = "--socket"

    def wait_until_ready(self):
        wait_until(lambda: listening(self.port), seconds=60)


class NginxWithUwsgiPass(Nginx):
    def __init__(self, upstream, line=""):
        self.line = line
        super().__init__(upstream)

    def location(self, upstream, more):
        usual = glob.glob("/etc/nginx/uwsgi_params") + glob.glob("/*/*/etc/nginx/uwsgi_params")
        return f"include {usual[0]}; uwsgi_pass {upstream.address}; {self.line}"
