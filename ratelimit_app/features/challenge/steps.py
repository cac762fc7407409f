from ratelimit_app.process.feature import SiteFeature


class Challenges(SiteFeature):
    """Passes that browsers earn by a moment's work, when a rule with `challenge` refuses them."""
