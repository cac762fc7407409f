import contextlib
import socket
import socketserver
import threading
import time


class SlowProxy(socketserver.ThreadingTCPServer):
    """Relays to a loopback port, and makes each of its replies `delay` seconds late."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream_port, delay):
        super().__init__(("127.0.0.1", 0), Relay)
        self.port = self.server_address[1]
        self.upstream_port = upstream_port
        self.delay = delay
        self.flowing = threading.Event()
        self.flowing.set()
        self.reply_held = threading.Event()
        self.relays = []
        self.loses_commit_replies = False  # Of transactions that have saved counts.
        self.lost_replies = 0

    def silence_open_connections(self):
        """As after a failover: they carry nothing more, and are not closed. New ones work."""
        for relay in self.relays:
            relay.is_silent = True

    @contextlib.contextmanager
    def holding_replies(self):
        """Let no reply through. The event that this gives is set once one is waiting."""
        self.reply_held.clear()
        self.flowing.clear()
        try:
            yield self.reply_held
        finally:
            self.flowing.set()

    def before_reply(self):
        time.sleep(self.delay)
        if not self.flowing.is_set():
            self.reply_held.set()
            self.flowing.wait()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class Relay(socketserver.BaseRequestHandler):
    is_silent = has_counted = is_committing = False

    def handle(self):
        self.server.relays.append(self)
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            arguments = [self.request, upstream, self.passes_request]
            threading.Thread(target=copy, args=arguments, daemon=True).start()
            copy(upstream, self.request, self.passes_reply)

    def passes_request(self, data):
        self.has_counted |= b'INSERT INTO "ratelimit_app_count"' in data
        self.is_committing = self.has_counted and b"COMMIT" in data
        self.has_counted &= not self.is_committing
        return not self.is_silent

    def passes_reply(self, data):
        self.server.before_reply()
        if self.is_committing and self.server.loses_commit_replies:
            self.server.lost_replies += 1
            raise ConnectionResetError
        return not self.is_silent


def copy(source, destination, passes):
    # Either side may hang up at any moment; the other must then see the end too.
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            if passes(data):
                destination.sendall(data)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)
