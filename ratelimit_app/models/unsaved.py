"""Items of batches that could not be saved when they came."""

from django.db import models


class Unsaved(models.Model):
    """An item that is tried again: its saver or a look-up has failed, or it erases late batches."""

    name = models.CharField(max_length=32)  # Of its list in the batch.
    item = models.TextField()  # As JSON.

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name
