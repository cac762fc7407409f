"""Whether anything is enforcing the rules that are meant for the edge."""

from ratelimit_app.process.exchange import FAULTS, Exchange
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.rule import Mode
from ratelimit_app.stores.shared import SharedStore


def idle_edge_rules(runtime: Runtime) -> list[str]:
    """The edge rules that are on, if no service has reported for a minute."""
    rules = runtime.rulebook.rules.values()
    store = runtime.engine.store
    names = [rule.name for rule in rules if rule.edge and rule.mode is not Mode.OFF]
    if not names or not isinstance(store, SharedStore):
        return names
    try:
        return [] if store.fault or Exchange(store.redis).has_edge() else names
    except FAULTS:  # Nothing is known, and services go on limiting without Redis.
        return []
