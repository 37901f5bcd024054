"""With a real draft model, a hit gives the cold run's tokens and accepts as many drafts."""

import pytest
import tiny
from engine import Engine, connector, kv_digests, prompt


@pytest.mark.parametrize(
    ("method", "is_async"), [("eagle", False), ("eagle", True), ("eagle3", True), ("mtp", True)]
)
def test_a_hit_restores_the_drafts_kv(node, tmp_path, method, is_async):
    model, drafting = tiny.with_draft(tmp_path, method)
    settings = connector(node.address, node, skip_slow_loads=False, require_cache=True)
    arguments = {"speculative_config": drafting, "async_scheduling": is_async, **tiny.ARGUMENTS}
    with Engine(model, kv_transfer_config=settings, **arguments) as engine:

        def accepted_in(ask, asked):
            before = engine.metric("spec_decode_num_accepted_tokens")
            answer = ask(asked, tokens=12)
            return answer, engine.metric("spec_decode_num_accepted_tokens") - before

        for asked in (prompt(seed, 390) for seed in range(4)):
            cold, accepted = accepted_in(engine.ask_kvdock, asked)
            [computed] = engine.on_workers(kv_digests)
            hit, accepted_on_hit = accepted_in(engine.ask_kvdock, asked)
            [restored] = engine.on_workers(kv_digests)
            assert (cold.cached, hit.cached) == (0, 384) and hit.agrees_with(cold)
            assert len(set(computed) & set(restored)) >= 3 and accepted_on_hit == accepted
        assert engine.metric("spec_decode_num_accepted_tokens") > 0
