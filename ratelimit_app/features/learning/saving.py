"""Learning in a Django process."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from ratelimit_app.features.learning import traffic
from ratelimit_app.features.learning.learner import Learning
from ratelimit_app.process.feature import SiteFeature


class SavedLearning(SiteFeature, Learning):
    """Saves what is learnt. The keeper inserts the samples, and merges them once a minute."""

    def savers(self) -> Mapping[str, Callable[[list[Any]], None]]:
        return {"samples": traffic.save}

    def tidy(self) -> None:
        traffic.roll_up(self.process.config.history_days, time.time())

    def forget(self) -> None:
        self.take(is_last=True)
