"""Saves batches to the database, each of them once."""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from django.db import DataError, Error, IntegrityError, transaction

from ratelimit_app.models.database import delete_old, primary, writing
from ratelimit_app.models.markers import LedgerWriter
from ratelimit_app.models.unsaved import Unsaved
from ratelimit_app.models.upsert import upsert
from ratelimit_app.process import timing
from ratelimit_app.process.exchange import Parcel
from ratelimit_app.process.feature import Batch, SiteFeature
from ratelimit_app.request.log import LineBudget

logger = logging.getLogger("ratelimit_app")

_RETRIED_AT_ONCE = 900  # SQLite's limit of parameters is 999.
_MYSQL_BAD_TEXT = (1267, 1270, 1271, 1366, 3988)
_warnings = LineBudget()


def save(parcels: Sequence[Parcel], features: Sequence[SiteFeature]) -> None:
    """Save parcels in one transaction with each sender's last number, which shows up a repeat."""
    with writing():
        together: Batch = defaultdict(list)
        for parcel in _not_saved_before(parcels):
            with suppress(ValueError):
                for name, items in json.loads(parcel.body).items():
                    together[name] += items
        refused = _save_items(together, features)
    for feature in features:
        feature.log_lost(refused)


def put_aside(name: str, items: Sequence[Any]) -> None:
    """Keep items that cannot be saved yet, for `save_unsaved`. Call it inside the transaction."""
    rows = [Unsaved(name=name, item=json.dumps(item)) for item in items]
    Unsaved.objects.using(primary()).bulk_create(rows)


def save_unsaved(features: Sequence[SiteFeature]) -> None:
    """Try again the items that were put aside longest ago. Those that fail go to the back."""
    rows = Unsaved.objects.using(primary()).order_by("pk")
    if not rows.exists():
        return
    with writing():
        waiting = list(rows.select_for_update()[:_RETRIED_AT_ONCE])
        rows.filter(pk__in=[row.pk for row in waiting]).delete()
        together: Batch = defaultdict(list)
        for row in waiting:
            together[row.name].append(json.loads(row.item))
        refused = _save_items(together, features)
    for feature in features:
        feature.log_lost(refused)


def forget_old_senders() -> None:
    delete_old(LedgerWriter.objects.filter(at__lt=time.time() - timing.SENDER_KEPT_SECONDS))


def _not_saved_before(parcels: Sequence[Parcel]) -> list[Parcel]:
    """The parcels that are new. Their numbers are recorded as saved."""
    now = time.time()
    rows = {(parcel.sender,): {"batch": 0, "at": now} for parcel in parcels}
    # This locks the rows, and so waits for any earlier attempt whose commit is still under way.
    upsert(LedgerWriter, ["name"], rows, sets=["at"])
    writers = LedgerWriter.objects.using(primary()).filter(name__in=[name for (name,) in rows])
    for name, number in writers.values_list("name", "batch"):
        rows[name,]["batch"] = number
    new = []
    for parcel in parcels:
        if parcel.number > (row := rows[parcel.sender,])["batch"]:
            row["batch"] = parcel.number
            new.append(parcel)
    upsert(LedgerWriter, ["name"], rows, sets=["batch"])
    return new


def _save_items(batch: Batch, features: Sequence[SiteFeature]) -> Batch:
    """Pass the items to their savers. Returns those that the database can never hold."""
    return {
        name: list(_refused_of(batch[name], name, save_items))
        for feature in features
        for name, save_items in feature.savers().items()
        if batch.get(name)
    }


def _refused_of(
    items: list[Any], name: str, save_items: Callable[[list[Any]], None]
) -> Iterator[Any]:
    """Save the items, so that none holds up the others. Yields those that can never be saved."""
    try:
        with transaction.atomic(primary()):
            save_items(items)
    except Exception as error:
        if isinstance(error, Error) and not _is_bad_value(error):
            raise  # The whole batch is tried again.
        if len(items) > 1:
            yield from _refused_of(items[: len(items) // 2], name, save_items)
            yield from _refused_of(items[len(items) // 2 :], name, save_items)
            return
        is_logged = _warnings.take((name, type(error))) is not None
        if _is_bad_value(error):
            if is_logged:
                logger.warning("An item of %s cannot be saved: %s", name, type(error).__name__)
            yield items[0]
        else:
            if is_logged:
                logger.exception("Saving an item of %s failed. It is kept, and tried again.", name)
            put_aside(name, items)


def _is_bad_value(error: Exception) -> bool:
    """Whether the database, or its driver, has refused a value."""
    if isinstance(error, DataError | IntegrityError | OverflowError | UnicodeEncodeError):
        return True
    return isinstance(error, Error) and bool(error.args) and error.args[0] in _MYSQL_BAD_TEXT
