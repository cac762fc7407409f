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
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            threading.Thread(target=copy, args=[self.request, upstream], daemon=True).start()
            copy(upstream, self.request, self.server.before_reply)


def copy(source, destination, before_sending=lambda: None):
    # Either side may hang up at any moment; the other must then see the end too.
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            before_sending()
            destination.sendall(data)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)
