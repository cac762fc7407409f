from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.history.models import Alert, Count, Dashboard, Record
from ratelimit_app.features.learning.models import Traffic
from ratelimit_app.features.lists.models import AccessEntry, Override
from ratelimit_app.features.usage.models import (
    DailyUsage,
    Doubt,
    Draw,
    Grant,
    Milestone,
    Once,
    OwnQuota,
    Usage,
    UsageReset,
)
from ratelimit_app.models.markers import LedgerWriter, Marker
from ratelimit_app.models.rules import Limit, Member, Rule, Tier
from ratelimit_app.models.unsaved import Unsaved
from ratelimit_app.models.versions import Change, Imported

__all__ = [
    "AccessEntry",
    "AddressList",
    "Alert",
    "Change",
    "Count",
    "DailyUsage",
    "Dashboard",
    "Doubt",
    "Draw",
    "Grant",
    "Imported",
    "LedgerWriter",
    "Limit",
    "Marker",
    "Member",
    "Milestone",
    "Once",
    "Override",
    "OwnQuota",
    "Record",
    "Rule",
    "Tier",
    "Traffic",
    "Unsaved",
    "Usage",
    "UsageReset",
]
