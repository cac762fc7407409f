"""A django-tenants site: the shared app that holds the tenants."""
