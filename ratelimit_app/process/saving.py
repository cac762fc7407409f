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
from ratelimit_app.models.upsert import upsert
from ratelimit_app.process.exchange import Parcel
from ratelimit_app.process.feature import Batch, SiteFeature
from ratelimit_app.request.log import LineBudget
from ratelimit_app.rules.rates import DAY

logger = logging.getLogger("ratelimit_app")

_SENDER_SECONDS = 7 * DAY  # A batch that is sent again after this long would count twice.
_MYSQL_BAD_TEXT = (1267, 1270, 1271, 1366, 3988)
_warnings = LineBudget()


def save(parcels: Sequence[Parcel], features: Sequence[SiteFeature]) -> None:
    """In one transaction with each sender's last number, by which a repeat is recognised."""
    with writing():
        together: Batch = defaultdict(list)
        for parcel in _not_saved_before(parcels):
            with suppress(ValueError):
                for name, items in json.loads(parcel.body).items():
                    together[name] += items
        refused = {
            name: list(_refused_of(together[name], name, save_items))
            for feature in features
            for name, save_items in feature.savers().items()
            if together[name]
        }
    for feature in features:
        feature.log_lost(refused)


def forget_old_senders() -> None:
    delete_old(LedgerWriter.objects.filter(at__lt=time.time() - _SENDER_SECONDS))


def _not_saved_before(parcels: Sequence[Parcel]) -> list[Parcel]:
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


def _refused_of(
    items: list[Any], name: str, save_items: Callable[[list[Any]], None]
) -> Iterator[Any]:
    """Save the items. Yields those that can never be saved, so that they hold up no others."""
    try:
        with transaction.atomic(primary()):
            save_items(items)
    except Exception as error:
        if not _is_bad_value(error):
            raise
        if len(items) > 1:
            yield from _refused_of(items[: len(items) // 2], name, save_items)
            yield from _refused_of(items[len(items) // 2 :], name, save_items)
            return
        if _warnings.take((name, type(error))) is not None:
            logger.warning("An item of %s cannot be saved: %s", name, type(error).__name__)
        yield items[0]


def _is_bad_value(error: Exception) -> bool:
    if isinstance(error, DataError | IntegrityError) or not isinstance(error, Error):
        return True
    return bool(error.args) and error.args[0] in _MYSQL_BAD_TEXT
