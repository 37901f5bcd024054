"""The files that a run leaves."""

import json
import os
import platform
import re
import subprocess
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

from .gate import Result

SCHEMA_VERSION = 1
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def overall(results: list[Result]) -> str:
    statuses = {result.status for result in results}
    return "failed" if "failed" in statuses else "incomplete" if "not_run" in statuses else "passed"


def tail(output: Path, result: Result) -> str:
    lines = (output / result.log).read_text().splitlines(keepends=True) if result.log else []
    return "".join(lines[-60:])


def write_environment(output: Path, is_offline: bool) -> None:
    """Names no variable's value, so it holds no secret."""
    facts = {
        "schema_version": SCHEMA_VERSION,
        "commit": _ask("git", "rev-parse", "HEAD"),
        "has_uncommitted_changes": bool(_ask("git", "status", "--porcelain")),
        "offline": is_offline,
        "machine": platform.machine(),
        "kernel": platform.release(),
        "cores": len(os.sched_getaffinity(0)),
        "page_size": os.sysconf("SC_PAGE_SIZE"),
        "python": platform.python_version(),
        "rustc": _ask("rustc", "--version"),
    }
    (output / "environment.json").write_text(json.dumps(facts, indent=1) + "\n")


def _ask(*command: str) -> str | None:
    try:
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=30
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None


def write_results(output: Path, profile: str, status: str, results: list[Result]) -> None:
    gates = [asdict(result) for result in results]
    report = {
        "schema_version": SCHEMA_VERSION,
        "profile": profile,
        "status": status,
        "gates": gates,
    }
    (output / "results.json").write_text(json.dumps(report, indent=1) + "\n")

    rows = [f"| {r.name} | {r.status} | {r.seconds:.0f} | {_cell(r.reason)} |\n" for r in results]
    head = f"# {profile}: {status}\n\n| gate | status | seconds | reason |\n|---|---|---|---|\n"
    (output / "summary.md").write_text(head + "".join(rows))

    def count(status: str) -> str:
        return str(sum(result.status == status for result in results))

    counts = {"tests": str(len(results)), "failures": count("failed"), "skipped": count("not_run")}
    suite = ElementTree.Element("testsuite", {"name": profile, **counts})
    for result in results:
        case = ElementTree.SubElement(
            suite, "testcase", classname=profile, name=result.name, time=str(result.seconds)
        )
        if result.status != "passed":
            kind = "failure" if result.status == "failed" else "skipped"
            note = ElementTree.SubElement(
                case, kind, message=_NOT_XML.sub("?", result.reason or "")
            )
            note.text = _NOT_XML.sub("?", tail(output, result))
    ElementTree.ElementTree(suite).write(output / "junit.xml", "utf-8", xml_declaration=True)


def _cell(text: str | None) -> str:
    return re.sub(r"([\\|`*<\[])", r"\\\1", " ".join((text or "").split()))
