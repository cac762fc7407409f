from ratelimit_app.features.history.models import Alert, Count, Dashboard, Record
from ratelimit_app.features.learning.models import Traffic
from ratelimit_app.features.lists.models import AccessEntry, Override
from ratelimit_app.features.usage.models import (
    DailyUsage,
    Doubt,
    Milestone,
    Once,
    Usage,
    UsageReset,
)
from ratelimit_app.models.markers import LedgerWriter, Marker
from ratelimit_app.models.rules import Change, Limit, Member, Rule, Tier

__all__ = [
    "AccessEntry",
    "Alert",
    "Change",
    "Count",
    "DailyUsage",
    "Dashboard",
    "Doubt",
    "LedgerWriter",
    "Limit",
    "Marker",
    "Member",
    "Milestone",
    "Once",
    "Override",
    "Record",
    "Rule",
    "Tier",
    "Traffic",
    "Usage",
    "UsageReset",
]
