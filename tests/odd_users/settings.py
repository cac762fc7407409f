from tests.site.settings import *  # noqa: F403
from tests.site.settings import DATABASES, INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "tests.odd_users"]
AUTH_USER_MODEL = "odd_users.Account"
if "sqlite" not in DATABASES["default"]["ENGINE"]:
    DATABASES["default"]["TEST"] = {"NAME": "test_odd_users"}
