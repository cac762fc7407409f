"""Learning in a Django process."""

import time

from ratelimit_app.features.learning import traffic
from ratelimit_app.features.learning.learner import Learning
from ratelimit_app.models.database import writing
from ratelimit_app.process.feature import SiteFeature


class SavedLearning(SiteFeature, Learning):
    """Each process inserts its own samples, and one at a time merges them."""

    def save(self, at_once: bool) -> None:
        # If this save fails, the samples are dropped: they are only statistics.
        if samples := self.take(at_once)["samples"]:
            with writing():
                traffic.save(samples)

    def tidy(self) -> None:
        traffic.roll_up(self.process.config.history_days, time.time())

    def forget(self) -> None:
        self.take(at_once=True)
