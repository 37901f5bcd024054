"""The mark by which the server's adapter knows the keys that the engines' connector has made.

It is in the model's name, since that is the one part of a key that no request can choose.
"""

import re

from .. import content_id

# LMCache joins the model's name, the rank, the object group, the chunk's hash and any salt.
_KEY = re.compile(r"kvdock-[0-9a-f]{64}@[0-9a-f]+@[0-9a-f]+@(?P<hash>[0-9a-f]+)(@[^@]+)?")
_LEAST_HASH_DIGITS = 32


def digest(content: object) -> str:
    return content_id(content).partition(":")[2]


def model_name(content: object) -> str:
    return f"kvdock-{digest(content)}"


def cache_salt_of(key: str) -> str:
    """Of a key that has no fault."""
    return "".join(key.split("@")[4:])


def fault_of(key: str) -> str | None:
    """Why the key may stand for two different chunks, and what to do about it."""
    if not (match := _KEY.fullmatch(key)):
        return (
            f"the keys of {key.partition('@')[0]!r} do not say which weights or LoRA adapter made "
            'a chunk; start vLLM with "kv_connector": "KvdockLMCacheConnector" and '
            '"kv_connector_module_path": "kvdock.lmcache.vllm"'
        )
    if len(match["hash"]) < _LEAST_HASH_DIGITS:
        return (
            "its hashes are so short that two prompts could share one; start the LMCache server "
            "with --hash-algorithm blake3"
        )
    return None
