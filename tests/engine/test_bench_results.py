"""How `make bench` turns its figures into ratios."""

from xml.etree import ElementTree

from bench import chart
from bench.results import Result, best_peer, table, unequal_prompts

RESULTS = [
    Result("photo", "qvl", 16, "s", [5, 6, 70], 325, limit=3),
    Result("photo", "qvl-q8", 8, "s", [4], 325),
    Result("photo", "qvl-q4", 4, "s", [2], 325),
    Result("photo", "wide", 16, "s", [12], 325),
    Result("photo", "byte", 8, "s", [10], 325),
    Result("photo", "nibble", 4, "s", [11], 325),
    Result("decode", "qvl", 16, "tok/s", [9], 23, limit=10),
    Result("decode", "wide", 16, "tok/s", [3], 23),
    Result("decode", "<other>", 16, "tok/s", [6], 24),
]


def test_each_mode_meets_the_fastest_peer_with_at_least_its_bits():
    peers = [best_peer(result, RESULTS).engine for result in RESULTS if result.is_qvl]
    assert peers == ["wide", "byte", "byte", "<other>"]


def test_times_and_rates_give_ratios_the_same_way_round():
    endings = [line.split()[-3:] for line in table(RESULTS) if " qvl " in line]
    assert endings == [["50%", "2.00x", "wide"], ["90%", "1.50x", "<other>"]]
    labels = [element.text for element in ElementTree.fromstring(chart.draw(RESULTS))]
    assert {"6 (2.0x)", "4 (2.5x)", "2 (5.0x)", "9 (1.5x)", "<other>"} <= set(labels)


def test_one_more_prompt_token_spoils_a_comparison():
    assert unequal_prompts(RESULTS) == ["decode"]
