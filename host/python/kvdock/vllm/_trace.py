"""Records the shape of the traffic, without its tokens, for `kvdock-sim replay`."""

import hashlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ._insides.request import Request
from ._messages import Scope
from ._names import BlockNames
from ._settings import RareWarning

# As in the Mooncake traces, and the default of `kvdock-sim replay`.
_TOKENS_PER_ID = 512
# Any reader of JSON keeps a number of so many bytes exact.
_ID_BYTES = 6
_MOST_WAITING = 1024


class Trace:
    def __init__(self, path: str) -> None:
        self._path, self._thread = Path(path), ThreadPoolExecutor(1, "kvdock-trace")
        self._room = threading.Semaphore(_MOST_WAITING)
        self._warn = RareWarning("kvdock left a request out of its trace: %s")

    def record(self, request: Request, scope: Scope) -> None:
        if self._room.acquire(blocking=False):
            self._thread.submit(self._append, request, scope, time.time_ns() // 1_000_000)
        else:
            self._warn(f"{self._path} is written too slowly")

    def _append(self, request: Request, scope: Scope, timestamp: int) -> None:
        try:
            line = {
                "timestamp": timestamp,
                "input_length": request.prompt_length,
                "hash_ids": _hash_ids(request, scope),
            }
            # One write to a file opened anew, so that engines can share it and it can be rotated.
            with self._path.open("ab", buffering=0) as file:
                file.write(json.dumps(line).encode() + b"\n")
        except Exception as error:
            self._warn(repr(error))
        finally:
            self._room.release()

    def shutdown(self) -> None:
        self._thread.shutdown()


def _hash_ids(request: Request, scope: Scope) -> list[int]:
    """Two prompts have the same leading ids as far as they could share blocks."""
    adapter = request.lora and request.lora.path
    chain, ids = hashlib.sha256(repr((scope, adapter, request.cache_salt)).encode()), []
    for name in BlockNames(request, 0).up_to(request.prompt_length, _TOKENS_PER_ID):
        chain.update(name)
        ids.append(int.from_bytes(chain.digest()[:_ID_BYTES], "little"))
    return ids
