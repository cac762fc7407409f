import allauth
from django.utils.version import get_version_tuple

from tests.site.settings import *  # noqa: F403
from tests.site.settings import DATABASES, INSTALLED_APPS, MIDDLEWARE, REST_FRAMEWORK

ROOT_URLCONF = "tests.stacks.urls"
INSTALLED_APPS = [
    *INSTALLED_APPS,
    "allauth",
    "allauth.account",
    "allauth.headless",
    "dj_rest_auth",
    "ninja_extra",
    "oauth2_provider",
    "project.shop",
    "rest_framework_api_key",
]
MIDDLEWARE = [*MIDDLEWARE, "allauth.account.middleware.AccountMiddleware"]
AUTHENTICATION_BACKENDS = [
    "django.contrib.auth.backends.ModelBackend",
    "allauth.account.auth_backends.AuthenticationBackend",
]
REST_FRAMEWORK = REST_FRAMEWORK | {
    "DEFAULT_AUTHENTICATION_CLASSES": ["rest_framework.authentication.TokenAuthentication"]
}
if get_version_tuple(allauth.__version__) >= (65, 4):
    ACCOUNT_LOGIN_METHODS = {"username", "email"}
else:
    ACCOUNT_AUTHENTICATION_METHOD = "username_email"
ACCOUNT_EMAIL_VERIFICATION = "none"
ACCOUNT_RATE_LIMITS = False
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
if "sqlite" not in DATABASES["default"]["ENGINE"]:
    DATABASES["default"]["TEST"] = {"NAME": "test_stacks"}
