from ratelimit_app.models.access import AccessEntry, Override
from ratelimit_app.models.history import Alert, Change, Count, Dashboard, Record
from ratelimit_app.models.markers import Marker
from ratelimit_app.models.rules import Limit, Member, Rule, Tier

__all__ = [
    "AccessEntry",
    "Alert",
    "Change",
    "Count",
    "Dashboard",
    "Limit",
    "Marker",
    "Member",
    "Override",
    "Record",
    "Rule",
    "Tier",
]
