"""Background work that can be slow, and that the keeper does for the whole site."""

import time
from collections.abc import Mapping, Sequence

from ratelimit_app.callers.kinds import ClientKinds
from ratelimit_app.models.database import primary, writing
from ratelimit_app.models.markers import Marker
from ratelimit_app.models.rules import Member
from ratelimit_app.process import saving, timing
from ratelimit_app.process.feature import SiteFeature


def run(features: Sequence[SiteFeature], kinds: ClientKinds, markers: Mapping[str, str]) -> None:
    """Do the chores that are due. The markers say when any keeper last did them."""
    for feature in features:
        feature.watch()
    if claim(Marker.ALERTS, markers.get(Marker.ALERTS), timing.ALERTS_SECONDS):
        for feature in features:
            feature.check()
    if claim(Marker.ROLL_UP, markers.get(Marker.ROLL_UP), timing.TIDY_SECONDS):
        for feature in features:
            feature.tidy()
        kinds.forget_deleted(Member)
        saving.forget_old_senders()
        saving.save_unsaved(features)


def claim(name: str, last: str | None, seconds: int) -> bool:
    """Claim a job that runs once every `seconds`. Returns True in only one process.

    The job's marker row stores the number of the last interval in which it ran. The process that
    changes the row from `last` to the current interval gets the job.
    """
    turn = int(time.time()) // seconds
    # A marker slightly in the future was set by a host with a fast clock. Leave the job to it.
    if last is not None and 0 <= (int(last) - turn) * seconds < timing.FAST_CLOCK_SECONDS:
        return False
    markers = Marker.objects.using(primary())
    with writing():
        if last is None:
            return markers.get_or_create(name=name, defaults={"value": str(turn)})[1]
        return bool(markers.filter(name=name, value=last).update(value=str(turn)))
