from django.conf.urls.i18n import i18n_patterns
from django.contrib import admin
from django.contrib.auth.views import LoginView
from django.urls import include, path
from django.views.decorators.cache import cache_page
from django.views.decorators.csrf import csrf_exempt
from rest_framework.authtoken.views import obtain_auth_token
from rest_framework.routers import DefaultRouter
from rest_framework_simplejwt.views import TokenObtainPairView

from ratelimit_app.admin import register
from ratelimit_app.metrics import metrics
from ratelimit_app.views import LimitsView
from tests.site import views

staff_site = admin.AdminSite(name="staff")
register(staff_site)

router = DefaultRouter()
router.register("items", views.Items, basename="item")

urlpatterns = [
    path("admin/", admin.site.urls),
    path("page/", views.page, name="page"),
    path("page.pdf", views.page),
    path("async/", views.async_page),
    path("hook/", csrf_exempt(views.page)),
    path("users/<int:pk>/", views.page, name="user"),
    path("api/", include(router.urls)),
    path("api/echo/", views.Echo.as_view(), name="echo"),
    path("api/private/", views.Private.as_view()),
    path("api/unthrottled/", views.Echo.as_view(throttle_classes=[])),
    path("api/skips-throttles/", views.SkipsThrottles.as_view()),
    path("api/skips-checks/", views.SkipsChecks.as_view()),
    path("api/cached/", cache_page(60)(views.Echo.as_view())),
    path("api/wrapped/", lambda request: views.Echo.as_view()(request)),
    path("api/wrapped-basic/", lambda request: views.Basic.as_view()(request)),
    path("api/basic-unthrottled/", views.Basic.as_view(throttle_classes=[])),
    path("body/", views.body),
    path("api/upload/", views.Upload.as_view()),
    path("bulk/", views.bulk),
    path("async/bulk/", views.async_bulk),
    path("api/bulk/", views.Bulk.as_view()),
    path("stream/", views.stream),
    path("broken/", views.broken),
    path("api/limits/", LimitsView.as_view()),
    path("login/", LoginView.as_view(template_name="admin/login.html", next_page="/page/")),
    path("api/token/", obtain_auth_token),
    path("api/jwt/", TokenObtainPairView.as_view()),
    path("api/defaults/", views.DrfDefaults.as_view()),
    path("status/<int:status>/", views.with_status),
    path("metrics", metrics),
    path("staff/", staff_site.urls),
    *i18n_patterns(path("shop/", views.page, name="shop")),
]
