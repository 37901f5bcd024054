"""The figures as text."""

from .work import MIB, Row, Verdict

# How each unit is shown: its name, and what a value is divided by.
UNITS = {
    "bytes_per_s": ("GB/s", 1e9),
    "lookups_per_s": ("lookups/s", 1),
    "cpu_s_per_GB": ("CPU s/GB", 1),
    "us": ("µs", 1),
    "idle_us": ("µs", 1),
    "s": ("s", 1),
    "times": ("times", 1),
    "cores": ("% of a core", 0.01),
    "blocks": ("blocks", 1),
    "bytes": ("MiB", MIB),
}


def figure(value: float, unit: str) -> str:
    value /= UNITS[unit][1]
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}" if value >= 1 else f"{value:.3f}"


def title(row: Row) -> str:
    return f"{row.work} ({UNITS[row.unit][0]})"


def table(rows: list[Row], verdicts: list[Verdict]) -> str:
    """One work's rows: the median, the spread, kvdock's over it, and the best setting."""
    own, lines = next(row for row in rows if row.role == "own"), [title(rows[0])]
    for row in rows:
        spread = f"{figure(row.min, row.unit)}-{figure(row.max, row.unit)}"
        spread = spread if row.rounds > 1 else "one run"
        ratio = f"{own.value / row.value:.2f}x" if row is not own and row.value else ""
        figures = f"{figure(row.value, row.unit):>8}{spread:>17}{ratio:>8}"
        lines.append(f"  {row.system:<34}{figures}  {row.setting}".rstrip())
    for verdict in verdicts:
        outcome = "met" if verdict.met else "MISSED"
        lines.append(f"  {outcome}: {verdict.target} (kvdock is {verdict.ratio:.2f}x that)")
    return "\n".join(lines)
