"""A real hit in a fresh process, on whichever release of vLLM is installed."""

import pytest
import tiny
from engine import Engine, connector, is_scheduling_async, prompt


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_another_process_hits_on_a_prompt_and_its_reply(model, node, is_async):
    settings = connector(node.address, node, skip_slow_loads=False, require_cache=True)
    arguments = {**tiny.ARGUMENTS, "kv_transfer_config": settings, "async_scheduling": is_async}
    first = prompt(1, 378)
    with Engine(model, **arguments) as engine:
        assert engine.on_workers(is_scheduling_async) == [is_async]
        second = {"prompt_token_ids": first["prompt_token_ids"] + engine.ask(first).tokens + [7]}
        right = engine.ask_cold(second)
    # None of these sways the KV.
    with Engine(model, **arguments, max_model_len=1024, max_num_seqs=3, seed=5) as engine:
        hit = engine.ask(second)
    assert hit.cached == 384 and hit.agrees_with(right)
