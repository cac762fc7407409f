from django.conf import settings
from django.db import models
from rest_framework_api_key.models import AbstractAPIKey


class Product(models.Model):
    """An item that the demo shop sells."""

    name = models.CharField(max_length=100)
    price = models.DecimalField(max_digits=8, decimal_places=2)

    def __str__(self) -> str:
        return self.name


class Order(models.Model):
    """One customer's order for one product."""

    customer = models.ForeignKey(settings.AUTH_USER_MODEL, on_delete=models.CASCADE)
    product = models.ForeignKey(Product, on_delete=models.PROTECT)
    placed = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"Order {self.pk}"


class Organisation(models.Model):
    """A business customer. Its members and its API keys share its plan."""

    name = models.CharField(max_length=100)
    plan = models.SlugField(blank=True, help_text="The name of a tier.")
    subscribed_on = models.DateField(null=True, blank=True)
    members = models.ManyToManyField(
        settings.AUTH_USER_MODEL, related_name="organisations", blank=True
    )

    def __str__(self) -> str:
        return self.name


class OrganisationKey(AbstractAPIKey):
    """An API key that an organisation's own programs call with."""

    organisation = models.ForeignKey(Organisation, models.CASCADE, related_name="keys")

    class Meta(AbstractAPIKey.Meta):
        verbose_name = "organisation key"
        verbose_name_plural = "organisation keys"
