from ratelimit_app.models.access import AccessEntry
from ratelimit_app.models.history import Count, Dashboard
from ratelimit_app.models.markers import Marker
from ratelimit_app.models.rules import Limit, Rule, Tier

__all__ = ["AccessEntry", "Count", "Dashboard", "Limit", "Marker", "Rule", "Tier"]
