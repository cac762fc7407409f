"""Run pytest on a throw-away PostgreSQL: `python -m tests.on_postgresql [PYTEST ARGUMENTS]`."""

import os
import signal
import sys

import pytest

from tests.servers import PostgresServer

if __name__ == "__main__":
    # Being terminated must stop the cluster too, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with PostgresServer() as server:
        os.environ.update(server.environment, TEST_DATABASE="postgresql")
        sys.exit(pytest.main(sys.argv[1:]))
