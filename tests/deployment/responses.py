from collections import Counter


def statuses(responses):
    return [response.status_code for response in responses]


def tally(responses):
    return Counter(statuses(responses))


def limits_seen(clients, path="/limited/sync/"):
    """The limit that each client is told of; None where it is not limited."""
    responses = [client.get(path).raise_for_status() for client in clients]
    return [response.headers.get("X-RateLimit-Limit") for response in responses]
