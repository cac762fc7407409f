"""The command line of the service."""

import logging
import os
import signal
import sys
import threading
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

try:
    import grpc

    from ratelimit_app.envoy.service import Server
except ImportError as error:
    sys.exit(f"{error}. Install django-ratelimit-app with its extra `envoy`.")

from ratelimit_app.frameworks.edge import Edge

logger = logging.getLogger("ratelimit_app")


def _host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def _arguments() -> Namespace:
    parser = ArgumentParser(
        prog="python -m ratelimit_app.envoy",
        description="Enforce a Django site's edge rules, as Envoy's rate limit service.",
    )
    add = parser.add_argument
    url = os.environ.get("RATELIMIT_REDIS_URL")
    add("--redis-url", default=url, required=not url, help="or set RATELIMIT_REDIS_URL")
    add("--port", type=int, default=8081, help="default: 8081")
    add("--host", default="127.0.0.1", help="the address to listen at (default: loopback)")
    add("--key-prefix", default="", help="the KEY_PREFIX of the site's cache")
    add("--cluster", action="store_true", help="the URL is a Redis Cluster node")
    add(
        "--sentinel",
        type=_host_and_port,
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="once for each; the URL's host is then the primary's name",
    )
    add("--timeout", type=float, default=0.25, help="seconds to wait for Redis (default: 0.25)")
    add("--name", default="edge", help="the route on the dashboard (default: edge)")
    add("--tls-cert", type=Path, metavar="FILE", help="the service's certificate chain")
    add("--tls-key", type=Path, metavar="FILE", help="its private key")
    add("--tls-client-ca", type=Path, metavar="FILE", help="require client certificates from it")
    arguments = parser.parse_args()
    files = (arguments.tls_cert, arguments.tls_key, arguments.tls_client_ca)
    if any(files) and not all(files[:2]):
        parser.error("TLS needs both --tls-cert and --tls-key")
    if not 0 <= arguments.port <= 65535:
        parser.error("a port is a number from 0 to 65535")
    return arguments


def _credentials(arguments: Namespace) -> grpc.ServerCredentials | None:
    if not arguments.tls_cert:
        return None
    own = (arguments.tls_key.read_bytes(), arguments.tls_cert.read_bytes())
    authority = arguments.tls_client_ca.read_bytes() if arguments.tls_client_ca else None
    return grpc.ssl_server_credentials([own], authority, authority is not None)


def main() -> None:
    arguments = _arguments()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    is_stopping = threading.Event()
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop_signal, lambda number, frame: is_stopping.set())
    host = f"[{arguments.host.strip('[]')}]" if ":" in arguments.host else arguments.host
    try:
        edge = Edge(
            None,
            arguments.redis_url,
            name=arguments.name,
            key_prefix=arguments.key_prefix,
            cluster=arguments.cluster,
            sentinels=arguments.sentinel,
            sentinel_kwargs={"password": os.environ.get("RATELIMIT_SENTINEL_PASSWORD")},
            timeout=arguments.timeout,
        )
        server = Server(edge, f"{host}:{arguments.port}", _credentials(arguments))
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"The service cannot start: {error}")
    server.start()
    logger.info("Listening at %s:%d.", host, server.port)
    is_stopping.wait()
    server.stop()


if __name__ == "__main__":
    main()
