"""Our background writes, beside a site's transaction that reads and then writes."""

import subprocess
import sys

import pytest

SCENARIO = """
import sys, threading, django
from django.conf import settings

path, journal = sys.argv[1:]
settings.configure(
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "ratelimit_app"],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": path,
            "OPTIONS": {"init_command": f"PRAGMA journal_mode={journal}"},
        }
    },
)
django.setup()
from django.db import OperationalError, connection, connections, transaction
from ratelimit_app.models import database
from ratelimit_app.models.own_connection import OwnConnection

def write_ours():
    own = OwnConnection("test")
    for _ in range(100):
        try:
            with own.in_use(), database.writing():
                return connections[database.primary()].cursor().execute("INSERT INTO t VALUES (2)")
        except OperationalError:
            tried.set()

tried, writer = threading.Event(), threading.Thread(target=write_ours)
cursor = connection.cursor()
cursor.execute("CREATE TABLE t (n)")
with transaction.atomic():
    cursor.execute("SELECT * FROM t").fetchall()
    writer.start()
    while writer.is_alive() and not tried.wait(0.01):
        pass
    cursor.execute("INSERT INTO t VALUES (1)")
writer.join()
print(*(n for (n,) in cursor.execute("SELECT n FROM t")))
"""


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_we_write_only_after_it_has_ended(tmp_path, journal):
    python = [sys.executable, "-W", "error::DeprecationWarning"]
    command = [*python, "-c", SCENARIO, tmp_path / "db", journal]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == ["1", "2"], result.stderr
