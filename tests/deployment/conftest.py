import shutil

import pytest

from tests.deployment.sites import Site, redis_caches, sqlite_databases
from tests.servers import PostgresServer, RedisServer


@pytest.fixture(scope="session")
def migrated_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("migrated")
    database = folder / "db.sqlite3"
    Site(folder, DATABASES=sqlite_databases(database), RATELIMIT={"STORE": "memory"}).manage(
        "migrate"
    )
    return database


@pytest.fixture
def site_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def site_postgresql():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def site(tmp_path, migrated_database, site_redis):
    """A site with no rules yet, and its own Redis and SQLite database."""
    database = shutil.copy(migrated_database, tmp_path)
    return Site(tmp_path, DATABASES=sqlite_databases(database), CACHES=redis_caches(site_redis.url))


@pytest.fixture
def on_postgresql(site, site_postgresql):
    site = site.but(DATABASES={"default": site_postgresql.database})
    site.manage("migrate")
    return site
