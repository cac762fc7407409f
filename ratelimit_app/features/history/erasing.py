"""Erases people from block records, alerts, learnt traffic and the notes on grants.

A mark is the digest of an id, a name or an address. A note says which marks to erase. It stays
among the unsaved items for some minutes, and so also erases what arrives late in a batch.
"""

import json
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from django.contrib.auth import get_user_model

from ratelimit_app.callers import identity, tenants
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.kinds import ClientKinds
from ratelimit_app.features.history import records
from ratelimit_app.features.history.models import Alert, Record
from ratelimit_app.features.learning import traffic
from ratelimit_app.features.learning.peaks import Name
from ratelimit_app.features.usage.models import Grant
from ratelimit_app.models.database import delete_old, primary, writing
from ratelimit_app.models.unsaved import Unsaved
from ratelimit_app.process.saving import put_aside
from ratelimit_app.request.clients import ClientId, scoped
from ratelimit_app.rules.keys import USER, field_text
from ratelimit_app.rules.text import digest, printable

NOTES = "erasures"
_NOTE_SECONDS = 600
_LATE_SECONDS = 5  # Requests that are under way are erased too. Later ones are recorded again.
_NAMING = ("pk", "at", "who", "user", "username", "address", "owner")
_AT_ONCE = 500


def mark(sort: str, text: str) -> str:
    return digest(f"{sort} {field_text(printable(text)) if sort == 'name' else text}")


def marks_of(row: Any) -> list[str]:
    """The marks of a user, or of another holder of credentials, in the current tenant."""
    as_user = ClientId(USER, str(row.pk), tenants.owning(row.__class__))
    names = filter(None, (identity.username_of(row), records.email_of(row)))
    marks = [mark("name", scoped(as_user.tenant, name)) for name in names]
    if isinstance(row, get_user_model()):
        marks.append(mark("owner", str(as_user)))
    return [*marks, mark("user", identity.counted_as(row, as_user) or "")]


def note(marks: Iterable[str]) -> None:
    with writing():
        put_aside(NOTES, [[time.time() + _LATE_SECONDS, list(marks)]])


def keep_recent(notes: list[Any]) -> None:
    """The saver of notes: it puts them aside again, until they expire."""
    put_aside(NOTES, [each for each in notes if each[0] > time.time() - _NOTE_SECONDS])


def note_missing_clients(kinds: ClientKinds) -> None:
    """Note the history's clients that no longer exist. `deletions` does that for users."""
    named = Record.objects.using(primary()).exclude(owner__startswith=f"{USER}:").order_by()
    owners = set(named.values_list("owner", flat=True).distinct())
    owners |= {name.get("owner", "") for _, name in traffic.names()}
    owners |= {name.get("owner", "") for name in _names_in_alerts()}
    owners |= _owners_of_notes()
    if gone := kinds.missing(each for each in owners if not each.startswith(f"{USER}:")):
        note(mark("owner", each) for each in gone)


class Eraser:
    """Carries out the notes. It reads a block record again only for a new note."""

    def __init__(self) -> None:
        self._until: dict[str, float] = {}  # For each mark, the time up to which it is erased.
        self._addresses: set[str] = set()  # The marks of the erased clients' addresses.
        self._last_read = 0

    def run(self) -> Counter[str]:
        """Erase what the notes name. Returns how many things of each sort were erased."""
        items = Unsaved.objects.using(primary()).filter(name=NOTES).values_list("item", flat=True)
        until = {each: at for at, marks in sorted(map(json.loads, items)) for each in marks}
        erased = Counter[str]()
        if not until.items() <= self._until.items():
            self._last_read = 0
            erased["notes on grants"] = _erase_notes_on_grants(until)
        self._until = until
        self._addresses = set()
        if until:
            erased["block records"] = self._erase_records()
            erased["alerts"] = self._delete(Alert, _names_in_alerts())
            erased["learnt names"] = traffic.erase_names(self._is_erased)
        if addresses := self._addresses - until.keys():
            note(addresses)
            erased += self.run()
        return erased

    def _erase_records(self) -> int:
        rows = Record.objects.using(primary()).order_by("pk").values(*_NAMING)
        erased = 0
        while page := list(rows.filter(pk__gt=self._last_read)[:_AT_ONCE]):
            erased += self._delete(Record, page)
            self._last_read = page[-1]["pk"]
        return erased

    def _delete(self, model: type[Record | Alert], names: Iterable[Any]) -> int:
        found = {name["pk"] for name in names if self._is_erased(name)}
        delete_old(model.objects.filter(pk__in=found))
        return len(found)

    def _is_erased(self, name: dict[str, Any]) -> bool:
        at = float(name.get("at", 0))
        is_erased = any(self._until.get(each, -1) >= at for each in _marks_in(name))
        # Anyone can type a name into a login form, so only a verified address is the client's.
        if is_erased and name.get("address") and (name["user"] or name["owner"]):
            self._addresses.add(mark("anonymous", origin_of(name["address"]).name))
        return is_erased


def _owners_of_notes() -> set[str]:
    grants = Grant.objects.using(primary()).exclude(note="")
    return set(grants.values_list("owner", flat=True).distinct())


def _erase_notes_on_grants(marks: Collection[str]) -> int:
    """Empty the notes on these owners' grants. The amounts stay, as in the rest of the ledger."""
    if not (found := [owner for owner in _owners_of_notes() if mark("owner", owner) in marks]):
        return 0
    with writing():
        grants = Grant.objects.using(primary()).exclude(note="")
        return sum(grants.filter(owner=owner).update(note="") for owner in found)


def _marks_in(name: Name) -> Iterator[str]:
    """The marks of whoever a record, an alert or a learnt peak names."""
    owner, user, username = (name.get(field) for field in ("owner", "user", "username"))
    address = origin_of(name["address"]).name if name.get("address") else ""
    # An organisation or a key may have the same name as a person.
    is_person = not owner or ClientId.parse(owner).kind == USER
    words = set(name["who"].split(" + ")) if is_person else set()
    yield from (mark(sort, text) for sort, text in (("owner", owner), ("user", user)) if text)
    yield from (mark("name", text) for text in {username, *words} if text and text != address)
    for text in filter(None, {address, *words}):
        yield mark("address", text)
        if not (owner or user or username):
            yield mark("anonymous", text)


def _names_in_alerts() -> Iterator[dict[str, Any]]:
    for alert in Alert.objects.using(primary()).filter(kind="quota"):
        values = alert.sentence[1] if alert.sentence else {"who": alert.text.split(" has used ")[0]}
        yield {"pk": alert.pk, "at": alert.at, **values}
    for alert in Alert.objects.using(primary()).filter(kind="blocks"):
        networks = alert.sentence[1].get("networks", "") if alert.sentence else ""
        for network in filter(None, networks.split(", ")):
            yield {"pk": alert.pk, "at": alert.at, "who": network}
