from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from ratelimit_app.models import Tier


@pytest.fixture
def go_to(clock):
    """Set the limiter's clock to a time in the site's zone."""

    def set_clock(text):
        moment = datetime.fromisoformat(text).replace(tzinfo=ZoneInfo("Europe/Berlin"))
        clock.sleep(moment.timestamp() - clock.time())

    set_clock("2031-03-10 12:00")
    return set_clock


@pytest.fixture
def ada(member, go_to):
    Tier.objects.create(name="pro")
    return member("ada")
