"""Runs a page's blocks as a reader would: in order, in one shell, from an empty directory."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from pages import ROOT, Block

_PAGE_SECONDS = 120
# The network has only loopback, so default ports are free. The shell is the first process of its
# own process namespace, so whatever a page has started ends with it, and nothing else does.
_ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
_PRELUDE = """
set -euo pipefail
ip link set lo up
wait_for() {
  until grep -qsF -- "$1" "$2"; do
    kill -0 $! 2>/dev/null || { echo "it ended before it printed \\"$1\\""; return 1; }
    sleep 0.02
  done
}
"""
_BACKGROUND = re.compile(r'(?P<command>.*?) &\s*(?:# wait for "(?P<text>.+)")?', re.DOTALL)
_FAILING = re.compile(r"(?P<command>.*?)\s+# exits with (?P<status>\d+)", re.DOTALL)


@dataclass
class _Step:
    """A block, or Python blocks that follow each other and so share their variables."""

    blocks: list[Block]
    outputs: list[Block] = field(default_factory=list)


def run(blocks: list[Block], folder: Path) -> None:
    """Raises `AssertionError`, with the block and what it printed, if one fails."""
    home, logs, steps = folder / "home", folder / "logs", _steps(blocks)
    home.mkdir()
    logs.mkdir()
    # For the commands that a page runs from a checkout.
    (home / "scripts").symlink_to(ROOT / "scripts")
    logged = [(step, logs / f"line-{step.blocks[0].line:04}") for step in steps]
    script = _PRELUDE + "".join(
        f"{{\n{_shell(step, log)}\n}} >{shlex.quote(str(log))} 2>&1\n" for step, log in logged
    )
    if failure := _run_isolated(script, home):
        begun = [f"{step.blocks[0]}" for step, log in logged if log.exists()] or ["the set-up"]
        printed = (f"--- {log.name}\n{log.read_text()[-2000:]}" for log in sorted(logs.iterdir()))
        raise AssertionError("\n".join([f"{begun[-1]} {failure}", *printed]))
    for step, log in logged:
        _check_outputs(step.outputs, log.read_text())


def _steps(blocks: list[Block]) -> list[_Step]:
    steps: list[_Step] = []
    for block in blocks:
        if block.language == "output":
            steps[-1].outputs.append(block)
        elif steps and _is_program(block) and _is_program(steps[-1].blocks[0]):
            steps[-1].blocks.append(block)
        else:
            steps.append(_Step([block]))
    return steps


def _is_program(block: Block) -> bool:
    return block.language == "python" and not block.saved_as


def _shell(step: _Step, log: Path) -> str:
    first, text = step.blocks[0], "".join(block.text for block in step.blocks)
    if first.saved_as:
        return f"printf %s {shlex.quote(text)} >{shlex.quote(first.saved_as)}"
    if _is_program(first):
        return f"{shlex.quote(sys.executable)} -c {shlex.quote(text)}"
    lines = re.split(r"(?<!\\)\n", text)
    return "\n".join(_line(first, line, f"{log}-job-{n}") for n, line in enumerate(lines))


def _line(block: Block, line: str, log: str) -> str:
    """Does what the line's comment tells the reader to do or to expect."""
    if job := _BACKGROUND.fullmatch(line):
        assert job["text"], f'{block}: a command that ends in & needs `# wait for "TEXT"`'
        text, log = shlex.quote(job["text"]), shlex.quote(log)
        return f"{job['command']} >{log} 2>&1 &\nwait_for {text} {log}"
    if failing := _FAILING.fullmatch(line):
        return f"status=0; {failing['command']} || status=$?; [ $status = {failing['status']} ]"
    return line


def _run_isolated(script: str, home: Path) -> str | None:
    """Says how the script failed, if it did."""
    programs = Path(os.environ.get("KVDOCK_PROGRAMS", ROOT / "target/debug"))
    assert (programs / "kvdockd").exists(), f"{programs} has no kvdockd; set KVDOCK_PROGRAMS"
    path = os.pathsep.join(os.path.abspath(one) for one in [programs, *os.get_exec_path()])
    try:
        shell = subprocess.run(
            [*_ISOLATED, "bash", "-c", script],
            cwd=home,
            env={"HOME": str(home), "PATH": path, "TMPDIR": str(home), "LC_ALL": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            timeout=_PAGE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"was still running after {_PAGE_SECONDS} seconds"
    return f"failed with status {shell.returncode}" if shell.returncode else None


def _check_outputs(outputs: list[Block], printed: str) -> None:
    # Each `in` consumes the lines up to its match, which checks the order too.
    unread = (line.split() for line in printed.splitlines())
    for output in outputs:
        for line in filter(str.strip, output.text.splitlines()):
            assert line.split() in unread, f"{output} shows {line!r}, but it printed:\n{printed}"
