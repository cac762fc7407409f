"""Lists as their publishers write them."""

import json

import pytest

from ratelimit_app.features.lists.networks import read_networks

BOTH = ["1.2.3.0/24", "2001:db8::/32"]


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
    assert read_networks(text) == (BOTH, [])


@pytest.mark.parametrize(
    "line", ["1.2.3.4, 1.2.3.400", "1.2.3.4, 5.6.7.8, oops", "1.2.3/24", "001.002.003.004"]
)
def test_a_line_and_a_string_are_refused_alike(line):
    for text in (f"9.9.9.9\n{line}", f'["9.9.9.9",\n{json.dumps(line)}]'):
        assert [(bad.number, bad.text) for bad in read_networks(text)[1]] == [(2, line)]


def test_only_the_first_row_can_be_a_heading():
    assert [bad.number for bad in read_networks("ip\n1.2.3.4\nnetwork error")[1]] == [3]
    assert read_networks("ip 1.2.3.4\n")[1]


def test_no_part_of_cut_off_json_is_read():
    text = json.dumps({"prefixes": [{"cidr": each} for each in BOTH]}, indent=1)
    for broken in (*(text[:end] for end in range(1, len(text))), "[" * 100_000):
        networks, [bad] = read_networks(broken)
        assert (networks, bad.is_broken_json) == ([], True)
