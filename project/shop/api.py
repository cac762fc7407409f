"""Plain viewsets: their limits come from the rules, through DEFAULT_THROTTLE_CLASSES."""

from contextlib import suppress

from django.contrib.auth.models import User
from django.db.models import QuerySet
from rest_framework import mixins, serializers, viewsets
from rest_framework.exceptions import NotAuthenticated
from rest_framework.request import Request
from rest_framework_api_key.permissions import KeyParser

from project.shop.models import Order, OrganisationKey, Product


class ProductSerializer(serializers.ModelSerializer[Product]):
    """A product, as the API shows it."""

    class Meta:
        model = Product
        fields = ["id", "name", "price"]


class OrderSerializer(serializers.ModelSerializer[Order]):
    """An order, as the API shows it."""

    class Meta:
        model = Order
        fields = ["id", "product", "placed"]


class ProductViewSet(viewsets.ReadOnlyModelViewSet[Product]):
    """The read-only product list, open to everyone."""

    queryset = Product.objects.order_by("name")
    serializer_class = ProductSerializer


class OrderViewSet(mixins.CreateModelMixin, viewsets.ReadOnlyModelViewSet[Order]):
    """The endpoints where a customer lists and places their own orders."""

    serializer_class = OrderSerializer

    def customer(self) -> User:
        """The signed-in user. An organisation's API key acts for its first member."""
        if isinstance(self.request.user, User):
            return self.request.user
        with suppress(OrganisationKey.DoesNotExist):
            key = OrganisationKey.objects.get_from_key(KeyParser().get(self.request) or "")
            member: User | None = key.organisation.members.first()
            if member and not key.has_expired:
                return member
        raise NotAuthenticated

    def check_permissions(self, request: Request) -> None:
        self.customer()

    def perform_create(self, serializer: serializers.BaseSerializer[Order]) -> None:
        serializer.save(customer=self.customer())

    def get_queryset(self) -> QuerySet[Order]:
        return Order.objects.filter(customer=self.customer()).order_by("-placed")
