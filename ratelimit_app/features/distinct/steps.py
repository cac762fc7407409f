from ratelimit_app.process.feature import Feature, SiteFeature


class Distinct(Feature):
    """`distinct`: an outcome that repeats an earlier one is not counted again."""


class SiteDistinct(SiteFeature, Distinct):
    """The same in a Django process."""
