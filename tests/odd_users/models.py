import uuid

from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.db import models


class Account(AbstractBaseUser):
    """A UUID key not named `id`, e-mail as the login, and no groups."""

    uid = models.UUIDField(primary_key=True, default=uuid.uuid4)
    mail = models.EmailField(unique=True)

    USERNAME_FIELD = EMAIL_FIELD = "mail"
    is_staff = True
    objects = BaseUserManager()

    def has_perm(self, *args):
        return True

    has_module_perms = has_perm
