"""Prints the test vectors of protocol version 1, which docs/protocol.md describes.

It shares no code with the Rust crate, so that each checks the other.
"""

import hashlib
import hmac
import json
import math
import struct
import zlib
from typing import Any

Json = dict[str, Any]

SECRET = bytes(range(32))
TENANT = "acme"
IDENTITY: Json = {
    "tenant": TENANT,
    "trust_domain": "prod",
    "weights": "git:" + "12" * 20,
    "adapter": None,
    "model_config": "sha256:" + "34" * 32,
    "tokenizer": "sha256:" + "56" * 32,
    "dtype": "bfloat16",
    "quantization": "fp8-é",
    "layout": "layer,kv,token,head,dim",
    "cache_group": 1,
    "tokens_per_block": 4,
    "layers": [0, 32, 32],
    "heads": [4, 4, 8],
}
# Name, weight, and whether it is down.
NODES = [("a", 1, False), ("b", 1, False), ("c", 3, False), ("d", 0, True)]


def sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def encode_identity(identity: Json) -> bytes:
    out = b""
    for name, value in identity.items():
        if name in ("adapter", "quantization"):
            out += b"\0" if value is None else b"\1" + sized(value.encode())
        elif isinstance(value, str):
            out += sized(value.encode())
        elif isinstance(value, int):
            out += struct.pack("<I", value)
        else:
            out += struct.pack("<3I", *value)
    return out


DIGEST = hashlib.sha256(b"kvdock identity 1\0" + encode_identity(IDENTITY)).digest()


def block_key(parent: bytes, tokens: list[int], extras: list[bytes], salt: bytes = b"") -> bytes:
    data = b"kvdock block 1\0" + DIGEST + parent
    data += struct.pack(f"<Q{len(tokens)}I", len(tokens), *tokens)
    data += struct.pack("<Q", len(extras)) + b"".join(map(sized, extras))
    if not salt:
        return hashlib.sha256(data).digest()
    salt_hash = hashlib.sha256(b"kvdock cache salt 1\0" + salt).digest()
    return hashlib.sha256(data + salt_hash).digest()[:28] + salt_hash[:4]


def with_cache_salt(salt: str) -> Json:
    first = block_key(bytes(32), [1, 2, 3, 4], [], salt.encode())
    second = block_key(first, [5, 6, 7, 8], [], salt.encode())
    return {
        "cache_salt": salt,
        "tokens": list(range(1, 9)),
        "keys": [first.hex(), second.hex()],
        "erase_key": (bytes(28) + first[28:]).hex(),
    }


def retention(session_id: str) -> Json:
    digest = hashlib.sha256(b"kvdock session id 1\0" + session_id.encode()).digest()
    return {"session_id": session_id, "name": int.from_bytes(digest[:8], "little")}


def chain(tokens: list[int], extras: list[str]) -> Json:
    keys, parent = [], bytes(32)
    for start in range(0, len(tokens) - 3, 4):
        own_extras = [extra.encode() for extra in extras] if start == 0 else []
        parent = block_key(parent, tokens[start : start + 4], own_extras)
        keys.append(parent.hex())
    return {"tokens": tokens, "extras": extras, "keys": keys}


def spans(blocks: int, starts: list[int]) -> list[Json]:
    """Where the spans of the tokens 0, 1, 2 and so on start."""
    found, parent = [], bytes(32)
    for depth in range(blocks):
        parent = block_key(parent, list(range(4 * depth, 4 * depth + 4)), [])
        if 4 * depth in starts:
            found.append({"depth": depth, "anchor": int.from_bytes(parent[16:24], "little")})
    return found


def owner(placement_key: int) -> str:
    """With real logarithms, where the crate has fixed point."""

    def cost(name: str, weight: int) -> float:
        seed = hashlib.sha256(b"kvdock node 1\0" + name.encode()).digest()[:8]
        x = placement_key ^ int.from_bytes(seed, "little")
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return -math.log2((x ^ x >> 31) / 2**64) / weight

    return min((cost(name, weight), name) for name, weight, _ in NODES if weight)[1]


def frame(kind: int, body: bytes, payload_len: int = 0) -> bytes:
    head = b"KV" + struct.pack("<BBII", 1, kind, len(body), payload_len)
    return head + struct.pack("<I", zlib.crc32(head + body)) + body


def mac(data: bytes) -> bytes:
    return hmac.digest(SECRET, data, "sha256")


def frames(key: bytes, checksum: int) -> dict[str, bytes]:
    limits = struct.pack("<HHII", 8, 128, 1 << 20, 2 << 20)
    credential = mac(b"kvdock credential 1\0" + TENANT.encode())[:16]
    resume = struct.pack("<BQQ", 1, 7, 9)
    hello = frame(1, struct.pack("<BBH", 1, 1, 3) + credential + b"\xaa" * 32 + limits + resume)
    challenge = frame(2, b"\1" + b"\xbb" * 32)
    proof = frame(3, mac(b"kvdock host proof 1\0" + hello + challenge))
    terms = struct.pack("<QQQH", 7, 2, 9, 4) + limits + b"\1"
    node_proof = mac(b"kvdock node proof 1\0" + hello + challenge + proof + terms)
    item = key + struct.pack("<QIIIQB", 11, 5, 6, 13, checksum, 1)
    put = struct.pack("<QQQIIHBB", 21, 20, 2, 1000, 500, 5, 2, 1)
    got = struct.pack("<QQQQB", 7, 2, 9, 22, 4)
    attach = frame(14, b"\2" + sized(b"end"))
    routes = b"".join(
        sized(name.encode()) + sized(f"{name}:7".encode()) + struct.pack("<I?", weight, is_down)
        for name, weight, is_down in NODES
    )
    epoch = struct.pack("<Q", 2)
    layout = struct.pack("<?I", False, 600) + sized(struct.pack("<4I", 1, 1, 0, 2))
    moved = struct.pack("<QIQBIQ", 77, 5, checksum, 1, 1_800_000_000, 9)
    model = sized(TENANT.encode()) + sized(IDENTITY["weights"].encode()) + DIGEST
    return {
        "hello": hello,
        "challenge": challenge,
        "proof": proof,
        "welcome": frame(4, terms + node_proof),
        "refusal": frame(5, b"\5" + sized(b"slow")),
        "goodbye": frame(6, b""),
        "register": frame(7, struct.pack("<H", 5) + encode_identity(IDENTITY)),
        "request": frame(8, put + item + b"\0", 5),
        "reply": frame(9, got + item + b"\0" + item + b"\1", 5),
        "stats_query": frame(10, struct.pack("<Q", 23)),
        "stats": frame(11, struct.pack("<QQ", 9, 23) + sized(b"blocks") + struct.pack("<Q", 42)),
        "receipt": frame(20, struct.pack("<Q", 24)),
        "link_query": frame(12, b""),
        "offers": frame(13, b"\1" + sized(b"@kvdock") + b"\3" + sized(b"")),
        "attach": attach,
        "attached_proof": frame(3, mac(b"kvdock host proof 1\0" + attach + hello + challenge)),
        "region": frame(15, struct.pack("<HQ", 8, 1 << 33) + sized(b"key")),
        "places": frame(16, struct.pack("<HQIHQI", 8, 1 << 32, 5, 0, 7, 9)),
        "routes_query": frame(17, struct.pack("<Q", 24)),
        "routes": frame(18, struct.pack("<QQQ", 9, 24, 2) + routes),
        "text": frame(19, b"{}"),
        "model_name": frame(21, struct.pack("<H", 5) + sized(b"org/model")),
        "defer": frame(22, encode_identity(IDENTITY) + sized(b"b") + struct.pack("<Q", 2) + key),
        "deferred": frame(23, b"\1\0"),
        "table_query": frame(24, struct.pack("<Q", 24)),
        "table": frame(25, struct.pack("<QQ?B", 9, 24, True, 1) + layout + epoch + routes),
        "move": frame(26, epoch + model + key + moved + struct.pack("<QII", 8, 6, 500)),
        "moved": frame(27, b"\2"),
    }


def main() -> None:
    key = block_key(bytes(32), [], [b"greeting"])
    checksum = zlib.crc32(key + struct.pack("<I", 5) + b"hello")
    tokens = [1, 2, 3, 4, 5, 6, 7, 0xFFFFFFFF, 9]
    derived = mac(b"kvdock new token 1\0" + b"\xcc" * 32)
    vectors = {
        "identity": IDENTITY,
        "identity_digest": DIGEST.hex(),
        "chains": [chain(tokens, extras) for extras in ([], ["salt"], ["sa", "lt"], [""])],
        "with_cache_salt": with_cache_salt("ann"),
        "retention": retention("chat-1"),
        "named": {
            "name": "greeting",
            "key": key.hex(),
            "shard_of_16": int.from_bytes(key[:4], "little") * 16 >> 32,
            "payload": "hello",
            "checksum": checksum,
        },
        "token": f"kvdock1:{TENANT}:{SECRET.hex()}\n",
        "derived_token": f"kvdock1:other:{derived.hex()}\n",
        "spans": spans(2100, [0, 512, 2048, 8192]),
        "short_spans": spans(
            10300, [512, *range(0, 16384, 2048), *range(16384, 32768, 4096), 32768, 40960]
        ),
        "owners": "".join(map(owner, range(200))),
        "frames": {name: data.hex() for name, data in frames(key, checksum).items()},
    }
    print(json.dumps(vectors, indent=1))


if __name__ == "__main__":
    main()
