from django.contrib import admin
from django.urls import include, path
from rest_framework.routers import DefaultRouter

from project.home import home
from project.shop.advice import advice
from project.shop.api import OrderViewSet, ProductViewSet
from project.shop.catalogue import catalogue
from project.shop.reports import stock

router = DefaultRouter()
router.register("products", ProductViewSet)
router.register("orders", OrderViewSet, basename="order")

urlpatterns = [
    path("", home, name="home"),
    path("api/advice/", advice, name="advice"),
    path("api/", include(router.urls)),
    path("catalogue/", catalogue, name="catalogue"),
    path("reports/stock/", stock, name="stock"),
    path("admin/", admin.site.urls),
]
