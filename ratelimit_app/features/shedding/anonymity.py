"""Whether a request that has crossed no middleware yet is sure to reach ours as anonymous.

Only code that we know is trusted not to recognise a caller, change the request or answer it.
"""

from collections.abc import Collection
from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.http import HttpRequest

from ratelimit_app.callers import api_keys, drf, signs
from ratelimit_app.conf import MIDDLEWARE, Config

CORS = "corsheaders.middleware.CorsMiddleware"
_WHITENOISE = "whitenoise.middleware.WhiteNoiseMiddleware"
_KNOWN_MIDDLEWARE = {
    MIDDLEWARE,
    CORS,
    _WHITENOISE,
    "allauth.account.middleware.AccountMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.sites.middleware.CurrentSiteMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csp.ContentSecurityPolicyMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.middleware.gzip.GZipMiddleware",
    "django.middleware.http.ConditionalGetMiddleware",
    "django.middleware.locale.LocaleMiddleware",
    "django.middleware.security.SecurityMiddleware",
}
_AUTHENTICATING_METHODS = ("initialize_request", "get_authenticators", "perform_authentication")


def unknown_code(config: Config, ignoring: Collection[str]) -> list[str]:
    """The names of the site's own hooks and middleware, which could recognise any caller."""
    trusted = {*_KNOWN_MIDDLEWARE, *ignoring}
    found = [path for path in settings.MIDDLEWARE if path not in trusted]
    if config.tier:
        found.append('RATELIMIT["TIER"]')
    if config.users:
        found.append('RATELIMIT["KEYS"]["user"]')
    return found


def shows_credentials(request: HttpRequest) -> bool:
    """Whether it has credentials anywhere that Django, DRF or a known package would look."""
    jwt_header = getattr(settings, "SIMPLE_JWT", {}).get("AUTH_HEADER_NAME")
    if signs.key(request, "") is not None or jwt_header in request.META:
        return True
    return "access_token" in unquote(request.META["QUERY_STRING"])  # For django-oauth-toolkit.


def may_be_answered_first(request: HttpRequest) -> bool:
    """Whether known middleware may redirect the request, or send a file."""
    if settings.PREPEND_WWW or (settings.SECURE_SSL_REDIRECT and not request.is_secure()):
        return True
    if _WHITENOISE not in settings.MIDDLEWARE:
        return False
    has_root_files = bool(getattr(settings, "WHITENOISE_ROOT", None))
    return has_root_files or request.path.startswith(urlsplit(settings.STATIC_URL or "").path)


def may_know_caller(view: drf.ViewFunction) -> bool:
    """Whether the view authenticates with code that could read anything."""
    if not drf.is_api_view(view):
        return getattr(view, "__module__", "").startswith(("ninja.", "ninja_extra."))
    from rest_framework.views import APIView

    cls = vars(view)["cls"]
    if any(getattr(cls, name) is not getattr(APIView, name) for name in _AUTHENTICATING_METHODS):
        return True
    if api_keys.models() and not drf.has_only_known(view, "permission_classes"):
        return True  # A permission class could read an API key from anywhere.
    return not drf.has_only_known(view, "authentication_classes")
