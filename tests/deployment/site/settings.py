"""A production-like site. `SITE_SETTINGS` in the environment holds JSON that is laid over it."""

import json
import os
import time

SECRET_KEY = "only-for-tests"
DEBUG = False
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "tests.deployment.site.urls"
INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "rest_framework",
    "rest_framework.authtoken",
    "ratelimit_app",
]
MIDDLEWARE = [
    "tests.deployment.site.middleware.name_the_worker",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "ratelimit_app.middleware.RateLimitMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
STATIC_URL = "/static/"
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"django.request": {"level": "ERROR"}},
}

# Makes this a host whose clock is wrong by so many seconds.
CLOCK_OFFSET = 0
# Has a process fall idle sooner.
IDLE_SECONDS = 0
WITHOUT_APP = False

globals().update(json.loads(os.environ["SITE_SETTINGS"]))

if CLOCK_OFFSET:
    import time_machine  # Only here, since it imports pytest, which slows each start.

    time_machine.travel(time.time() + CLOCK_OFFSET).start()


if IDLE_SECONDS:
    from ratelimit_app.process import timing

    timing.IDLE_SECONDS = IDLE_SECONDS

if WITHOUT_APP:
    del INSTALLED_APPS[-1], MIDDLEWARE[-1]
