"""Real servers on free loopback ports, for tests and benchmarks."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import psycopg
import redis


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, seconds=15):
    """Return the condition's first true value; fail if none comes in time."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < deadline, f"still false after {seconds} s: {condition}"
        # A condition that starts a process must leave some CPU for what it waits for.
        time.sleep(min(max(now - began, 0.02), 0.5))


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def frozen(*processes):
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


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
            [*self.program(), *basics, *self.options],
            cwd=self.folder.name,
            stdout=subprocess.DEVNULL,
        )
        wait_until(lambda: listening(self.port))
        return self

    def program(self):
        return ["redis-server"]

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


class SentinelServer(RedisServer):
    """Watches a primary under the name "main", and is quick to replace it."""

    def __init__(self, primary):
        super().__init__()
        Path(self.folder.name, "sentinel.conf").write_text(
            f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
            "sentinel down-after-milliseconds main 1000\n"
            "sentinel failover-timeout main 3000\n"
        )

    def program(self):
        return ["redis-sentinel", "sentinel.conf"]

    def has_promoted(self, replica):
        """From then on it is safe to ask the replica, whose connections a promotion closes."""
        return self.client.execute_command("SENTINEL MASTER", "main")["port"] == replica.port

    def knows_replica(self):
        return [each["flags"] for each in self.client.sentinel_slaves("main")] == ["slave"]


class RedisCluster(ExitStack):
    """Primaries that share the slots evenly."""

    def __init__(self, primaries=3):
        super().__init__()
        self.edges = [16384 * n // primaries for n in range(primaries + 1)]

    def __enter__(self):
        self.nodes = []
        for first, end in pairwise(self.edges):
            self._command(self._add_node(), "ADDSLOTS", *range(first, end))
        self._settle()
        return self

    def add_replica(self, primary):
        replica = self._add_node()
        self._settle()
        self._command(replica, "REPLICATE", self._id(primary))
        wait_until(lambda: replica.client.info().get("master_link_status") == "up")
        wait_until(lambda: all(b"slave" in self._command(node, "NODES") for node in self.nodes))
        return replica

    def wait_until_whole_without(self, dead):
        """Each node refuses all keys until it has heard that every slot is served again."""
        living = [node for node in self.nodes if node is not dead]
        wait_until(lambda: all(b"cluster_state:ok" in self._command(n, "INFO") for n in living))

    def owner(self, slot):
        ranges = self._command(self.nodes[0], "SLOTS")
        port = next(primary[1] for first, last, primary, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def move(self, slot):
        """Move a slot to another node, pausing when it opens, after each key, and at the end."""
        source = self.owner(slot)
        target = next(node for node in self.nodes if node is not source)
        self._command(target, "SETSLOT", slot, "IMPORTING", self._id(source))
        self._command(source, "SETSLOT", slot, "MIGRATING", self._id(target))
        yield
        while keys := self._command(source, "GETKEYSINSLOT", slot, 1):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
            yield
        for node in (target, *self.nodes):
            self._command(node, "SETSLOT", slot, "NODE", self._id(target))
        yield
        yield

    def scripts_run(self):
        stats = [node.client.info("commandstats") for node in self.nodes]
        return sum(each.get("cmdstat_evalsha", {"calls": 0})["calls"] for each in stats)

    def _add_node(self):
        options = "--cluster-enabled yes --cluster-node-timeout 2000 --repl-diskless-sync-delay 0"
        node = RedisServer(*options.split(), "--cluster-port", bus := free_port())
        self.enter_context(node)
        for other in self.nodes:
            self._command(other, "MEET", "127.0.0.1", node.port, bus)
        self.nodes.append(node)
        return node

    def _settle(self):
        def is_settled(node):
            known = self._command(node, "NODES")
            is_whole = known.count(b"\n") == len(self.nodes) and b"handshake" not in known
            return is_whole and b"cluster_state:ok" in self._command(node, "INFO")

        wait_until(lambda: all(map(is_settled, self.nodes)), seconds=30)

    def _id(self, node):
        return self._command(node, "MYID")

    def _command(self, node, *arguments):
        with redis.Redis(port=node.port, host="127.0.0.1", protocol=2) as client:
            client.response_callbacks.clear()
            return client.execute_command("CLUSTER", *arguments)


class PostgresServer:
    """A throw-away cluster that keeps its data and port through `stop` and `start`.

    It is empty, or a copy of `template`, a cluster that has stopped.
    """

    def __init__(self, template=None):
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
        if template:
            data = Path(template.folder.name, "data")
            subprocess.run(["cp", "-Rp", data, self.folder.name], user=self.user, check=True)
        else:
            options = "-U postgres -A trust -E UTF8 --no-locale --no-sync --wal-segsize 1"
            self._run("initdb", *options.split())

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log", "log", "--options", options)
        self.running = True
        return self

    def stop(self, mode="fast"):
        """Shut down at once, cutting off every client."""
        if self.running:
            self._run("pg_ctl", "stop", "--wait", "--mode", mode)
            self.running = False

    def query(self, sql):
        with psycopg.connect(
            f"host=127.0.0.1 port={self.port} user=postgres", autocommit=True
        ) as own:
            cursor = own.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def our_connections(self):
        own = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'ratelimit'"
        return self.query(own)[0][0]

    @contextmanager
    def frozen(self):
        pid = Path(self.folder.name, "data", "postmaster.pid").read_text().split()[0]
        (main := psutil.Process(int(pid))).suspend()
        with frozen(main, *main.children()):
            yield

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


@contextmanager
def pgbouncer(postgresql):
    """In transaction mode, with one server connection for all its clients. It gives its port."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={postgresql.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "PgBouncer is not installed; `make test` installs it"
        command = [program, "--quiet", "pgbouncer.ini"]
        with subprocess.Popen(command, cwd=folder, user=postgresql.user) as process:
            try:
                wait_until(lambda: listening(port))
                yield port
            finally:
                process.kill()
