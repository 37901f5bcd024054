"""The judgements of scripts/compare and scripts/soak, with no server."""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "lib"))

from compare import chart, targets
from compare.driver.client import Payloads
from compare.measure import measure
from compare.work import Entrant, Role, Row, Sample, Setting, Trial, Work
from soak.verdict import Interval, Usage, faults

AT_REST = {"evictions": 1, "pinned_bytes": 0, "quarantined_bytes": 0, "items_moving": 0, "holds": 0}
IDLE, BUSY = Usage(5e8, 10, 50), Usage(5e8, 140, 230)


def rows(**values: float) -> list[Row]:
    def row(role: Role) -> Row:
        return Row("a <work>", role, values[role], "bytes_per_s", 0, values[role], 5, role, "")

    return [row("own"), row("peer"), row("limit")]


@pytest.mark.parametrize(
    ("own", "peer", "limit", "met"),
    [
        (2.8, 2.0, 3.0, [True, True]),
        (2.6, 2.0, 3.0, [True, False]),
        (2.8, 2.9, 3.0, [False, True]),
    ],
)
def test_tcp_is_held_against_the_best_peer_and_the_limit(
    own: float, peer: float, limit: float, met: list[bool]
) -> None:
    assert [one.met for one in targets.over_tcp(rows(own=own, peer=peer, limit=limit))] == met


def test_each_entrant_runs_at_its_best_among_its_own_language() -> None:
    def setting(rate: float) -> Setting:
        def run(_seconds: float) -> Sample:
            return {"bytes_per_s": rate}

        return Setting(str(rate), run)

    entrants = [
        Entrant("a", "own", "Python", lambda: list(map(setting, (1, 4, 2, 3)))),
        Entrant("b", "peer", "native", lambda: pytest.fail("it was started")),
        Entrant("c", "limit", None, lambda: [setting(9)]),
    ]
    found = measure(Trial([Work("load", "bytes_per_s", "Python")], entrants), 3, 1)
    assert [(row.system, row.value, row.rounds) for row in found] == [("a", 4, 3), ("c", 9, 3)]


def test_another_blocks_bytes_are_caught() -> None:
    payloads, block = Payloads(range(8), 64), memoryview(bytearray(64))
    payloads.fill(3, [block])
    payloads.check(3, [block[:24], block[24:]])
    for number, pieces in ((4, [block]), (3, [block[24:], block[:24]])):
        with pytest.raises(SystemExit, match="wrong bytes"):
            payloads.check(number, pieces)


def test_the_chart_is_well_formed() -> None:
    ElementTree.fromstring(chart.svg([rows(own=0, peer=0, limit=0)] * 3))


@pytest.mark.parametrize(
    ("late", "tally", "after", "fault"),
    [
        (BUSY, Counter(), IDLE, ""),
        (replace(BUSY, memory=5.1e8), Counter(), IDLE, "memory grew"),
        (replace(BUSY, descriptors=160), Counter(), IDLE, "descriptors grew"),
        (replace(BUSY, mappings=300), Counter(), IDLE, "mappings grew"),
        (BUSY, Counter(), replace(IDLE, descriptors=11), "outlived"),
        (BUSY, Counter(wrong=1), IDLE, "wrong"),
        (BUSY, Counter(failed=50), IDLE, "failed"),
    ],
)
def test_a_soak_names_its_fault(late: Usage, tally: Counter[str], after: Usage, fault: str) -> None:
    steady = Interval(1, Counter(hits=100), BUSY)
    intervals = [steady] * 8 + [Interval(1, steady.tally + tally, late)] * 2
    assert [fault in one for one in faults(intervals, IDLE, after, AT_REST)] == [True] * bool(fault)
