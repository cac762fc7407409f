"""The fields of a body that has been parsed, perhaps in several ways."""

from collections.abc import Collection, Mapping, Sequence

from django.utils.datastructures import MultiValueDict

from ratelimit_app.frameworks.django.large_bodies import MAX_ITEMS, PastBounds, Path
from ratelimit_app.rules.request_data import RequestData, Unclear

MAX_CALLS = 100
Body = Mapping[str, object]


class Fields(RequestData):
    """The fields of one call. If `is_exhaustive`, a field that no reading has is surely missing."""

    def __init__(self, readings: Sequence[Body] = (), is_exhaustive: bool = False) -> None:
        self._readings = readings
        self._is_exhaustive = is_exhaustive

    def field(self, name: str) -> object:
        found = (_at(path, body) for body in self._readings for path in paths_of(name))
        values = tuple(value for value in found if value not in (None, ""))
        # A form's last value is the usual one, but a view can ask for them all.
        forms = (body for body in self._readings if isinstance(body, MultiValueDict))
        earlier = tuple(value for form in forms for value in form.getlist(name)[:-1] if value)
        if values or earlier:
            return Unclear(values, earlier) if earlier or len(values) > 1 else values[0]
        return None if self._readings and self._is_exhaustive else Unclear()


def paths_of(name: str) -> list[Path]:
    """What a name can mean: one key, or with dots, nested keys. Either could be a decoy."""
    return [(name,), tuple(name.split("."))] if "." in name else [(name,)]


def calls_in(parsed: Sequence[object], names: Collection[str], is_exhaustive: bool) -> list[Fields]:
    """The fields of each call. A JSON array is a batch if any of its objects has a named field."""
    readings = [_calls(each, names) for each in parsed if isinstance(each, Mapping | list)]
    return [
        Fields([calls[n] for calls in readings if n < len(calls)], is_exhaustive)
        for n in range(max(map(len, readings), default=1))
    ]


def _calls(parsed: Body | list[object], names: Collection[str]) -> list[Body]:
    if isinstance(parsed, Mapping):
        return [parsed]
    if len(parsed) > MAX_ITEMS:
        raise PastBounds(f"A body that is an array may have {MAX_ITEMS:,} items at most.")
    calls: list[Body] = [item for item in parsed if isinstance(item, Mapping)]
    paths = [path for name in names for path in paths_of(name)]
    if all(_at(path, call) is None for call in calls for path in paths):
        return [{}]
    if len(calls) > MAX_CALLS:
        raise PastBounds(f"A batch may have {MAX_CALLS} calls at most.")
    return calls


def _at(path: Path, value: object) -> object:
    for key in path:
        if not isinstance(value, Mapping):
            # A list may hold the value by position, so it stays, as a value that is not text.
            return value if isinstance(value, list) else None
        value = value.get(key)
    return value
