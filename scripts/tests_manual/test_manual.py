"""Runs the manual's commands, and follows its links. CONTRIBUTING.md describes the markers."""

import ast
import json
import re
import shlex
import subprocess

import pages
import pytest
import terminal
from pages import ROOT, Block

FILES = pages.markdown_files()
# These describe the design or the past, and have no task to follow.
NOT_TASKS = {"CHANGELOG.md", "docs/architecture.md", "docs/protocol.md", "docs/shim.md"}
TASKS = {page: pages.blocks(page) for page in FILES if page not in NOT_TASKS}
SKIPPED = [block for blocks in TASKS.values() for block in blocks if block.skip_reason]
COMMANDS = {"sh", "python"}
ILLUSTRATIONS = {"c", "diagram", "json", "layout"}


def to_run(page: str) -> list[Block]:
    return [
        block
        for block in TASKS[page]
        if block.saved_as or not (block.skip_reason or block.language in ILLUSTRATIONS)
    ]


@pytest.mark.parametrize("page", [page for page in TASKS if to_run(page)])
def test_a_pages_commands_work(page, tmp_path):
    terminal.run(to_run(page), tmp_path)


@pytest.mark.parametrize("block", SKIPPED, ids=str)
def test_a_block_that_cannot_run_here_at_least_parses(block):
    if block.language == "python":
        ast.parse(block.text)
    elif block.language == "sh":
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        for argument in json_arguments(block):
            json.loads(argument)
    pytest.skip(block.skip_reason)


def test_no_block_drops_out_unnoticed():
    for page, blocks in TASKS.items():
        for n, block in enumerate(blocks):
            if block.saved_as:
                later = (one for one in to_run(page) if one.line > block.line)
                is_used = any(block.saved_as in one.text for one in later)
                assert is_used, f"{block}: no later command uses {block.saved_as}"
            elif block.language == "output":
                is_printed = n > 0 and blocks[n - 1] in to_run(page)
                assert is_printed, f"{block}: an output must follow a block that is run"
            elif not block.skip_reason:
                is_known = block.language in COMMANDS | ILLUSTRATIONS
                assert is_known, f"{block}: a block of {block.language!r} needs a marker"


def test_the_readme_configures_vllm_as_the_engine_test_does():
    source = ast.parse((ROOT / "host/python/tests/engines/test_vllm_server.py").read_text())
    (tested,) = (
        ast.literal_eval(statement.value)
        for statement in source.body
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "README"
    )
    (recipe,) = (block for block in TASKS["README.md"] if "--kv-transfer-config" in block.text)
    assert [json.loads(argument) for argument in json_arguments(recipe)] == [tested]


def test_every_relative_link_resolves():
    broken = []
    for page in FILES:
        for link in pages.links(page):
            path, _, anchor = link.partition("#")
            target = (ROOT / page).parent / path if path else ROOT / page
            if not target.exists() or (anchor and anchor not in pages.anchors(target)):
                broken.append(f"{page}: {link}")
    assert not broken


def json_arguments(block: Block) -> list[str]:
    """Those in which the shell substitutes nothing."""
    words = shlex.split(block.text, comments=True)
    return [word for word in words if re.match(r'{\s*"', word) and "$" not in word]
