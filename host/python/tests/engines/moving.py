"""The connector's own saver and loader over plain tensors, with no engine."""

import math

from kvdock import Share, content_id
from kvdock.vllm._messages import Job, Part, Run, Scope
from kvdock.vllm._metrics import Tally
from kvdock.vllm._mover import Loader, Saver
from kvdock.vllm._parts import Holding

SCOPE = Scope("default", *[content_id("any")] * 3, None)


def movers(pages, device, connection):
    heads = Share(0, pages.pieces, pages.pieces)
    part = Part(0, 16, pages.block_bytes, "bfloat16", "plain", Share(0, 1, 1), heads)
    groups = {0: Holding(part, pages, None, (0, 1))}
    return Saver(groups, device, connection, Tally()), Loader(groups, device, connection, Tally())


def start(mover, prompt, block_ids, seconds=math.inf):
    """Moves a prompt's first blocks to or from these of the engine's."""
    names = [f"{prompt} {at}".encode() for at in range(len(block_ids))]
    job = Job("job", SCOPE, None, "", [Run(0, dict(enumerate(block_ids)), names)], seconds)
    return mover.submit(job, lambda: True)
