"""The lowest versions of the packages that the limiter works with. CI runs them."""

# We read the insides of these, so with an older one callers could be counted wrongly.
REQUIRED = {"django-allauth": "65.0", "django-ninja": "1.3"}
TESTED = {
    "channels": "4.1",
    "dj-rest-auth": "7.0",
    "django-ninja-jwt": "5.3.5",
    "django-oauth-toolkit": "3.0",
    "django-tenants": "3.8",
    "djangorestframework-api-key": "3.0",
    "djangorestframework-simplejwt": "5.3.1",
    "opentelemetry-api": "1.27",
}
