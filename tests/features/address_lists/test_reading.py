"""Lists as their publishers write them."""

import json

import pytest

from ratelimit_app.features.lists import parsing
from ratelimit_app.features.lists.parsing import read_networks

BOTH = ["1.2.3.0/24", "2001:db8::/32"]


def problems(text):
    with pytest.raises(ValueError, match=r"Line|JSON|list has") as error:
        read_networks(text)
    return str(error.value).splitlines()


@pytest.mark.parametrize(
    "text",
    [
        "; 9.9.9.9\n  ;8.8.8.8 ; was wrong\n1.2.3.0/24 ; SBL1\n2001:db8::/32;12:30:00",
        "1.2.3.0/24,GB,GB-EN,London,\r\n2001:db8::/32,,,Bury St. Edmunds,9.9.9.9\r\n",
        '# Feed\nnetwork,seen\n"1.2.3.0/24","02.01.2027, 12:30"\n,,\n"2001:db8::/32",12:30:00\n',
        "IP address;Country\n1.2.3.0/24;GB\n2001:db8::/32;FR\n",
        "cidr\n1.2.3.0/24\t17\n2001:db8::/32\t3\n",
        "1.2.3.0\t-\t1.2.3.255, 2001:db8::/32",
        "1.2.3.0\t255.255.255.0,,2001:db8::/32,",
        '[" 1.2.3.0 - 1.2.3.255 ", "2001:db8::/32\\t"]',
        '["\\u0031.2.3.0\\/24 # office", "2001:DB8::/32"]',
        '{"1.2.3.0/24": {"mac": "aa:bb:cc:dd:ee:ff", "v": "1.2.3"}, "2001:db8::/32": null}',
        '{"cidr":"1.2.3.0/24"}\n{"cidr":"2001:db8::/32"}\n{"at":"2027-01-01T12:30:00.5"}\n',
    ],
)
def test_formats(text):
    assert read_networks(text) == BOTH


@pytest.mark.parametrize(
    "line", ["1.2.3.4, 1.2.3.400", "1.2.3.4, 5.6.7.8, oops", "1.2.3/24", "001.002.003.004"]
)
def test_a_line_and_a_string_are_refused_alike(line):
    for text in (f"9.9.9.9\n{line}", f'["9.9.9.9",\n{json.dumps(line)}]'):
        assert problems(text) == [f"Line 2 is not an address or a network: {line}"]


def test_only_the_first_row_can_be_a_heading():
    assert [each[:7] for each in problems("ip\n1.2.3.4\nnetwork error")] == ["Line 3 "]
    assert problems("ip 1.2.3.4\n")[0].startswith("Line 1 is not")


def test_no_part_of_cut_off_json_is_read():
    text = json.dumps({"prefixes": [{"cidr": each} for each in BOTH]}, indent=1)
    for broken in (*(text[:end] for end in range(1, len(text))), "[" * 100_000):
        [problem] = problems(broken)
        assert problem.startswith("The JSON is cut off")


def test_quotes_inside_a_string_hide_and_add_nothing():
    notes = ['say "9.9.9.9"', "ends in \\"]
    assert read_networks(json.dumps([notes[0], BOTH[0], notes[1], BOTH[1]])) == BOTH


def test_reading_stops_after_twenty_bad_lines():
    assert problems("oops\n" * 50)[20:] == ["The rest was not checked."]


@pytest.mark.parametrize("text", ["1.1.1.1\n2.2.2.2\n3.3.3.3", "1.1.1.1 " * 7])
def test_too_many_networks_or_repeats(monkeypatch, text):
    monkeypatch.setattr(parsing, "MAX_NETWORKS", 2)
    monkeypatch.setattr(parsing, "_MAX_WITH_REPEATS", 6)
    assert problems(text) == ["The list has over 2 networks."]
