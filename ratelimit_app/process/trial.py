"""Builds the rules once, as a process would, for the system checks.

It uses no Redis and starts no thread.
"""

from django.db import InterfaceError, OperationalError, connections
from django.db.migrations.executor import MigrationExecutor

from ratelimit_app.conf import Config
from ratelimit_app.models.database import primary
from ratelimit_app.process.base import Process
from ratelimit_app.process.publication import RULES, SETTINGS, Part, Publication
from ratelimit_app.process.snapshot import Snapshot, settings_of
from ratelimit_app.request.engine import Engine
from ratelimit_app.rules.rule import Mode
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.memory import MemoryStore

_NO_RULES = Part.of({"rules": [], "ranks": {}, "counted_as": {}})


def try_settings(config: Config) -> None:
    """Build an empty rulebook, so that a bad setting raises. It opens no connection."""
    _build(config, {RULES: _NO_RULES, SETTINGS: Part.of(settings_of(config)._asdict())})


def try_stored_rules(config: Config) -> list[str]:
    """Build the stored rules, and raise any error but an outage of the database.

    Returns the names of the rules that are on, but are not valid and so are left out.
    """
    try:
        if not _is_migrated():  # `migrate` runs the checks first.
            return []
        publication = Snapshot(config).read()
    except (OperationalError, InterfaceError):
        return []
    built = _build(config, publication).rules
    stored = publication[RULES].data["rules"]
    on = (rule.get("name", "") for rule in stored if rule.get("mode") != Mode.OFF)
    return [name for name in on if name not in built]


def _build(config: Config, publication: Publication) -> Rulebook:
    process = Process(Engine(MemoryStore()), config.proxies, uses_threads=False)
    process.take_up(publication)
    return process.rulebook


def _is_migrated() -> bool:
    executor = MigrationExecutor(connections[primary()])
    return not executor.migration_plan(executor.loader.graph.leaf_nodes("ratelimit_app"))
