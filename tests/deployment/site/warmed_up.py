"""It serves one request as it is loaded, and so before a preloading server forks."""

from wsgiref.util import setup_testing_defaults

from django.core.wsgi import get_wsgi_application

application = get_wsgi_application()
setup_testing_defaults(environ := {"PATH_INFO": "/limited/sync/"})
application(environ, lambda status, headers: None).close()
