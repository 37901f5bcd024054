"""What kvdock aims at. Each function judges the rows of one work."""

from .work import Role, Row, Verdict


def _values(rows: list[Row], role: Role) -> list[float]:
    return [row.value for row in rows if row.role == role]


def _ratio(rows: list[Row], bound: float) -> float:
    (own,) = _values(rows, "own")
    # A figure can be zero, and JSON has no infinity.
    return own / max(bound, 1e-12)


def _at_least(rows: list[Row], bound: float, target: str) -> Verdict:
    return Verdict(f"at least {target}", ratio := _ratio(rows, bound), ratio >= 1)


def _under(rows: list[Row], bound: float, target: str) -> Verdict:
    return Verdict(f"under {target}", ratio := _ratio(rows, bound), ratio < 1)


def _beside_peers_and_limit(rows: list[Row], part: float, limit: str) -> list[Verdict]:
    return [
        _at_least(rows, max(_values(rows, "peer")), "the best peer"),
        _at_least(rows, part * max(_values(rows, "limit")), f"{part:.0%} of {limit}"),
    ]


def over_tcp(rows: list[Row]) -> list[Verdict]:
    return _beside_peers_and_limit(rows, 0.9, "bare TCP with a checksum")


def over_tls(rows: list[Row]) -> list[Verdict]:
    return _beside_peers_and_limit(rows, 0.85, "bare TLS")


def local(rows: list[Row]) -> list[Verdict]:
    return _beside_peers_and_limit(rows, 0.9, "the copy loop")


def lookup_rate(rows: list[Row]) -> list[Verdict]:
    return [_at_least(rows, 3 * max(_values(rows, "peer")), "3 x the best peer")]


def busy_lookup_p99(rows: list[Row]) -> list[Verdict]:
    return [_under(rows, 3, "3 x its p99 with no loads")]


def below_peers(rows: list[Row]) -> list[Verdict]:
    return [_under(rows, min(_values(rows, "peer")), "every peer")]


def above_peers(rows: list[Row]) -> list[Verdict]:
    ratio = _ratio(rows, max(_values(rows, "peer")))
    return [Verdict("more than every peer", ratio, ratio > 1)]


def server_cpu(rows: list[Row]) -> list[Verdict]:
    bound = 1.15 * min(_values(rows, "limit"))
    return [*below_peers(rows), _under(rows, bound, "1.15 x a bare sender")]


def scattered(rows: list[Row]) -> list[Verdict]:
    return [_at_least(rows, 0.9 * min(_values(rows, "limit")), "90% of contiguous")]


def flash(rows: list[Row]) -> list[Verdict]:
    return [_at_least(rows, 0.9 * min(_values(rows, "limit")), "90% of fio, or of bare TCP")]


def idle(rows: list[Row]) -> list[Verdict]:
    return [_under(rows, 0.01, "1% of a core")]
