from csp.constants import NONCE
from csp.decorators import csp_update

# A middleware, because settings in JSON cannot hold django-csp's mark for the nonce.
allow = csp_update({"script-src": [NONCE], "style-src": [NONCE]})
