"""Items of batches that could not be saved when they came."""

from django.db import models


class Unsaved(models.Model):
    """One item that waits for a bug to be mended, or for a look-up to work. It is tried again."""

    name = models.CharField(max_length=32)  # Of its list in the batch.
    item = models.TextField()  # As JSON.

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name
