"""Keeps tests away from live object stores, and secrets out of the evidence.

Run as a script, it starts a command without those settings. Cargo is told to start each test
that way, because a Cargo config can put them back after the runner has removed them.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping

_LIVE_SETTING = re.compile(r"^(AWS|MINIO|RUSTFS)_|(^|_)S3(_|$)|^KVDOCK_(SERVER|TOKEN_FILE)$", re.I)
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL|(^|_)KEY(_|$)", re.I)
_SECRET_SHAPES = r"(?<=kvdock1:)[\w-]+:[0-9a-f]{64}|(?<=://)[^/@\s:]*:[^/@\s]+(?=@)"
# A shorter value, such as "1" or "true", is no secret, and would be found all over a log.
_SHORTEST_SECRET = 8


def without_live_settings(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _LIVE_SETTING.search(name)}


def redactor(environment: Mapping[str, str]) -> Callable[[str], str]:
    values = (value for name, value in environment.items() if _SECRET_NAME.search(name))
    lines = {
        line for value in values for line in value.splitlines() if len(line) >= _SHORTEST_SECRET
    }
    longest_first = sorted(lines, key=len, reverse=True)
    secrets = re.compile("|".join([*map(re.escape, longest_first), _SECRET_SHAPES]), re.I)
    return lambda text: secrets.sub("[redacted]", text)


if __name__ == "__main__":
    os.execvpe(sys.argv[1], sys.argv[1:], without_live_settings(os.environ))
