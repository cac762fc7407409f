"""What a Django process knows of the site's callers."""

from collections.abc import Hashable

from ratelimit_app.callers import tenants
from ratelimit_app.callers.kinds import ClientKinds
from ratelimit_app.callers.members import Members
from ratelimit_app.callers.verified import Verified
from ratelimit_app.conf import Config
from ratelimit_app.request.clients import ClientId
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.cache import Cache


class Directory:
    """The kinds of client, and caches that spare a repeat caller any SQL."""

    rulebook: Rulebook

    def __init__(self, config: Config) -> None:
        self.config = config
        self.kinds = ClientKinds(config)
        self.members = Members()
        self.verified = Verified()
        self.ids: Cache[Hashable, tuple[ClientId | None, str | None]] = Cache(10_000)  # By row.
        # By `signs.key`: the user and username that an admitted request has proved.
        self.names: Cache[Hashable, tuple[str, str]] = Cache(10_000)
        self.has_tenants = tenants.are_in_use()
        self.may_warn_of_proxy = config.enabled and not config.proxies.is_stated
        self.database_answers = True  # While it does not, requests look nothing up.

    def expire_callers(self) -> None:
        self.members.expire()
        self.verified.expire()
