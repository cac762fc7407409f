"""Items of batches that could not be saved when they came."""

from django.db import models


class Unsaved(models.Model):
    """An item that the keeper tries again: one that has failed, or a note to erase a person."""

    name = models.CharField(max_length=32)  # Of its list in the batch.
    item = models.TextField()  # As JSON.

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name
