"""What is learnt from traffic, as it is stored."""

from django.db import models

from ratelimit_app.rules.values import MAX_NAME


class Traffic(models.Model):
    """How busy the clients of one rule and tier have been: a `Peaks`, as JSON."""

    series = models.CharField(max_length=32)  # See `Naming.series`.
    tier = models.CharField(max_length=MAX_NAME)  # The tier's first name.
    period = models.IntegerField()  # Seconds.
    at = models.BigIntegerField()
    is_closed = models.BooleanField(default=False)  # If so, it has the peaks of the day from `at`.
    peaks = models.TextField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["series"]), models.Index(fields=["is_closed", "at"])]

    def __str__(self) -> str:
        return f"{self.series} at {self.at}"
