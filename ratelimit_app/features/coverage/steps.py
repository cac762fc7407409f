from ratelimit_app.process.feature import SiteFeature


class Coverage(SiteFeature):
    """Which of the site's routes have no rule, and which logins have none against guessing."""
