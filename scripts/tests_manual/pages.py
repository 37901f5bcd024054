"""Reads the manual's Markdown: its fenced blocks with their markers, its links and its anchors."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_FENCE = re.compile(
    r"^(?:<!-- test: (?P<marker>[^\n]*) -->\n)?"
    r"(?P<indent> *)(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n(?P<text>.*?)^ *(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)
_MARKER = re.compile(r"skip, (?P<reason>.+)|save as (?P<file>\S+)")


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str
    skip_reason: str | None
    saved_as: str | None

    def __str__(self) -> str:
        return f"{self.page}:{self.line}"


def markdown_files() -> list[str]:
    """Includes files that are not committed yet."""
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.md"]
    return sorted(subprocess.check_output(command, cwd=ROOT, text=True).splitlines())


def blocks(page: str) -> list[Block]:
    source, found = (ROOT / page).read_text(), []
    for fence in _FENCE.finditer(source):
        line = source.count("\n", 0, fence.start("fence")) + 1
        marker = _MARKER.fullmatch(fence["marker"] or "")
        if fence["marker"] and not marker:
            raise ValueError(f"{page}:{line}: a marker is `skip, REASON` or `save as FILE`")
        reason, file = marker.group("reason", "file") if marker else (None, None)
        text = re.sub(f"(?m)^{fence['indent']}", "", fence["text"])
        found.append(Block(page, line, fence["language"], text, reason, file))
    return found


def links(page: str) -> list[str]:
    """The targets that are in this repository."""
    prose = re.sub(r"`[^`\n]*`", "", _without_blocks(page))
    targets = re.findall(r"\]\(([^)\s]+)\)", prose)
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors(path: Path) -> set[str]:
    """As GitHub makes them, which numbers a heading that repeats."""
    headings = re.findall(r"(?m)^#+ (.*)", _without_blocks(path))
    slugs = Counter(re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def _without_blocks(page: str | Path) -> str:
    return _FENCE.sub("", (ROOT / page).read_text())
