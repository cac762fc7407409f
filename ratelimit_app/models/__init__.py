from ratelimit_app.models.access import AccessEntry, Override
from ratelimit_app.models.history import Alert, Change, Count, Dashboard, Record, Traffic
from ratelimit_app.models.markers import Marker
from ratelimit_app.models.rules import Limit, Member, Rule, Tier
from ratelimit_app.models.usage import DailyUsage, Doubt, LedgerWriter, Milestone, Usage, UsageReset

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
    "Override",
    "Record",
    "Rule",
    "Tier",
    "Traffic",
    "Usage",
    "UsageReset",
]
