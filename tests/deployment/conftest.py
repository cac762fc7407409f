import shutil

import pytest

from tests.deployment.processes import forking
from tests.deployment.sites import Site, redis_caches, sqlite_databases
from tests.servers import PostgresServer, RedisServer


@pytest.fixture(scope="session", autouse=True)
def _forking():
    with forking():
        yield


def migrate(folder, databases):
    Site(folder, DATABASES=databases, RATELIMIT={"STORE": "memory"}).manage("migrate")


@pytest.fixture(scope="session")
def migrated_database(tmp_path_factory):
    database = tmp_path_factory.mktemp("migrated") / "db.sqlite3"
    migrate(database.parent, sqlite_databases(database))
    return database


@pytest.fixture(scope="session")
def migrated_postgresql(tmp_path_factory):
    with PostgresServer() as server:
        migrate(tmp_path_factory.mktemp("migrated"), {"default": server.database})
        server.stop()
        yield server


@pytest.fixture
def site_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def site_postgresql(migrated_postgresql):
    with PostgresServer(template=migrated_postgresql) as server:
        yield server


@pytest.fixture
def site(tmp_path, migrated_database, site_redis):
    """A site with no rules yet, and its own Redis and SQLite database."""
    database = shutil.copy(migrated_database, tmp_path)
    return Site(tmp_path, DATABASES=sqlite_databases(database), CACHES=redis_caches(site_redis.url))


@pytest.fixture
def on_postgresql(site, site_postgresql):
    return site.but(DATABASES={"default": site_postgresql.database})
