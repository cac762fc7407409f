"""A site's id in Redis, and the other ids that its database has had.

The id depends on the place where the database is reached. So a copy, a database that has moved,
and a second address each have their own rules, batches and keeper. A marker row records each id.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from django.db import Error, connections

from ratelimit_app.models.database import address_of_database, identity_of_server, primary, writing
from ratelimit_app.models.markers import Marker
from ratelimit_app.process import timing
from ratelimit_app.process.exchange import VERSION, Exchange, Parcel, position_of
from ratelimit_app.rules.text import digest

_ROW = f"{Marker.SITE}:"  # With an id, the name of a row. Its value is a position in the stream.
_START = "0-0"


class SiteIds:
    """This database's ids. Nothing is removed from another id, since this may be the copy."""

    def __init__(self) -> None:
        self.site = ""  # Empty until the database has told us.
        self._marker = ""
        self._site_of_0_3 = ""  # The id that release 0.3 gives this database.
        self._saved_up_to: dict[str, str] = {}  # By each id that the database records.
        self._announced_at = float("-inf")
        self._calling_since: float | None = None

    def read(self) -> None:
        """Learn the ids from the database, and record this one."""
        markers = Marker.objects.using(primary()).filter(name__startswith=Marker.SITE)
        rows = dict(markers.values_list("name", "value"))
        marker = rows.get(Marker.SITE) or _record(Marker.SITE, secrets.token_hex(8))
        if not marker:
            return
        if marker != self._marker:
            name = connections[primary()].settings_dict["NAME"]
            self._site_of_0_3 = digest(f"{VERSION} {marker} {name}")
            self.site = digest(f"{VERSION} {marker} {address_of_database()} {identity_of_server()}")
            self._marker = marker
        for name in {_ROW + self.site, _ROW + self._site_of_0_3} - rows.keys():
            rows[name] = _record(name, _START) or _START
        self._saved_up_to = {n.removeprefix(_ROW): rows[n] for n in rows if n.startswith(_ROW)}

    # Batches.

    def abandoned(self, exchange: Exchange) -> list[str]:
        """The other ids that have no keeper, and have batches that this database may lack."""
        others = {site: start for site, start in self._saved_up_to.items() if site != self.site}
        return exchange.without_keeper(others, _seconds_ago(timing.ABANDONED_SECONDS))

    def save_abandoned(self, exchange: Exchange, save: Callable[[Sequence[Parcel]], None]) -> None:
        """Save other ids' batches. They stay in Redis, as they may be for another database."""
        for site in self.abandoned(exchange):
            end = _seconds_ago(timing.ABANDONED_SECONDS)
            for parcels in exchange.batches_of(site, self._saved_up_to[site], end):
                save(parcels)
                with writing():
                    Marker.put(_ROW + site, parcels[-1].next_id, primary())
                self._saved_up_to[site] = parcels[-1].next_id

    def not_saved_elsewhere(self, parcels: Sequence[Parcel]) -> list[Parcel]:
        """Leave out parcels saved as abandoned so long ago that their numbers may be forgotten."""
        saved_up_to = position_of(self._saved_up_to.get(self.site, _START))
        first = min(saved_up_to, position_of(_seconds_ago(timing.SAVED_ELSEWHERE_SECONDS)))
        return [parcel for parcel in parcels if position_of(parcel.id) >= first]

    # Processes that cannot ask the database.

    def announce(self, exchange: Exchange, has_published: bool) -> None:
        """Tell this id to services, and to workers that start while the database is down."""
        if not has_published and time.monotonic() - self._announced_at < timing.ANNOUNCE_SECONDS:
            return
        self._announced_at = time.monotonic()
        noted = exchange.site_at(address := address_of_database())
        if noted != self.site and not exchange.has_keeper(noted):
            exchange.note_database(address)
        if self._should_lead_services(exchange, has_published):
            exchange.lead_services(self._saved_up_to)

    def _should_lead_services(self, exchange: Exchange, has_published: bool) -> bool:
        leader, its_ids = exchange.leader_of_services()
        our_ids = set(self._saved_up_to)
        since, self._calling_since = self._calling_since, None
        if not leader:
            return True
        if leader == self.site:
            return has_published or its_ids != our_ids
        if our_ids.isdisjoint({leader, *its_ids}):  # Another site altogether.
            return has_published
        if self.site in its_ids and leader not in our_ids:  # A copy of this database.
            return True
        if exchange.has_keeper(leader):
            return False
        exchange.call_keeper()  # It may only be idle.
        self._calling_since = since or time.monotonic()
        return time.monotonic() - self._calling_since >= timing.GONE_SECONDS


def _record(name: str, value: str) -> str | None:
    """Create a marker unless it exists, and return its value. None if that fails."""
    with suppress(Error), writing():  # A read-only database still has rules.
        markers = Marker.objects.using(primary())
        return markers.get_or_create(name=name, defaults={"value": value})[0].value
    return None


def _seconds_ago(seconds: float) -> str:
    """The id that a stream gave to its entries this long ago."""
    return f"{int((time.time() - seconds) * 1000)}-0"
