import os
import sys
import threading
import time

from flask import Flask

from ratelimit_app.wsgi import RateLimitMiddleware

app = Flask(__name__)


@app.get("/open/")
def open_():
    return {"django": "django" in sys.modules}


@app.get("/limited/sync/")
def limited():
    return "ok"


@app.get("/limited/broken/")
def broken():
    raise RuntimeError


@app.get("/limited/stream/")
def stream():
    return (time.sleep(0.02) or "part\n" for _ in range(3000))


connection = threading.Lock()


@app.get("/limited/scarce/")
def scarce():
    with connection:
        time.sleep(0.1)
    return "ok"


def identify(environ):
    return environ["HTTP_X_USER"].split()  # Raises for the anonymous.


app.wsgi_app = RateLimitMiddleware(
    app.wsgi_app, redis_url=os.environ["REDIS_URL"], identify=identify, name="flask"
)
