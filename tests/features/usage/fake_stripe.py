"""As much of Stripe's API as the guide to selling uses, served on loopback."""

import json
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

KEYS_LAST = 24 * 3600
PAGE = 10
OBJECTS = {
    "billing/meter_events": "billing.meter_event",
    "checkout/sessions": "checkout.session",
    "disputes": "dispute",
    "invoiceitems": "invoiceitem",
    "invoices": "invoice",
    "refunds": "refund",
    "subscriptions": "subscription",
}


class FakeStripe(HTTPServer):
    """`refused` and `unanswered` hold paths whose POSTs fail, before and after they take effect."""

    def __init__(self, clock):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.clock = clock
        self.rows = defaultdict(list)
        self.refused = set()
        self.unanswered = set()
        self._keys = {}

    def add(self, path, **fields):
        number = sum(map(len, self.rows.values()))
        row = {"id": f"id_{number}", "object": OBJECTS[path], "metadata": {}, **fields}
        self.rows[path].append(row)
        return row

    def metered(self, since, until):
        """The sum of a meter that keeps the latest event of each customer and hour."""
        hours = {}
        for event in self.rows["billing/meter_events"]:
            payload, at = event["payload"], int(event["timestamp"])
            if since <= at < until:
                hours[payload["stripe_customer_id"], at // 3600] = int(payload["value"])
        return sum(hours.values())

    def get(self, path, query):
        if path not in OBJECTS:
            path, its_id = path.rsplit("/", 1)
            return 200, next(row for row in self.rows[path] if row["id"] == its_id)
        if "" in query.values():
            return error(400, "A filter cannot be empty.")
        after = query.pop("starting_after", None)
        rows = [row for row in reversed(self.rows[path]) if query.items() <= row.items()]
        if path == "subscriptions":
            rows = [row for row in rows if row["status"] != "canceled"]
        if after:
            rows = rows[[row["id"] for row in rows].index(after) + 1 :]
        page = {"data": rows[:PAGE], "has_more": len(rows) > PAGE}
        return 200, {"object": "list", "url": f"/v1/{path}", **page}

    def post(self, path, fields, key):
        if path in self.refused:
            return error(503, "Not done.")
        now = self.clock.time()
        if key not in self._keys or now - self._keys[key][0] >= KEYS_LAST:
            self._keys[key] = now, fields, self._create(path, fields)
        _, first_fields, answer = self._keys[key]
        if fields != first_fields:
            return error(400, "This key was used with other parameters.")
        return error(504, "Done, but the answer is lost.") if path in self.unanswered else answer

    def _create(self, path, fields):
        if path == "billing/meter_events":
            age = self.clock.time() - int(fields["timestamp"])
            if not -300 <= age <= 35 * 86400:
                return error(400, "The timestamp is out of range.")
        row = self.add(path, **fields)
        if path == "checkout/sessions":
            row.update(url=f"{self.url}/{row['id']}", payment_status="unpaid", payment_intent=None)
        elif path == "invoiceitems":
            row["invoice"] = None
        elif path == "invoices" and fields.get("pending_invoice_items_behavior") == "include":
            for item in self.rows["invoiceitems"]:
                if item["customer"] == row["customer"] and not item["invoice"]:
                    item["invoice"] = row["id"]
        return 200, row


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self._answer(*self.server.get(url.path.removeprefix("/v1/"), nested(url.query)))

    def do_POST(self):
        fields = nested(self.rfile.read(int(self.headers["Content-Length"])).decode())
        key = self.headers["Idempotency-Key"] or object()
        self._answer(*self.server.post(self.path.removeprefix("/v1/"), fields, key))

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


def error(status, message):
    return status, {"error": {"message": message}}


def nested(form):
    """Reads `a[b]=c` as `{"a": {"b": "c"}}`."""
    fields = {}
    for name, value in parse_qsl(form, keep_blank_values=True):
        *parents, last = name.replace("]", "").split("[")
        inner = fields
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[last] = value
    return fields
