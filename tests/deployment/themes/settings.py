"""The demo shop, under the admin theme that THEME names."""

import os

from project.settings import *  # noqa: F403
from project.settings import INSTALLED_APPS

INSTALLED_APPS = [os.environ["THEME"], *INSTALLED_APPS]
ROOT_URLCONF = "tests.deployment.themes.urls"
