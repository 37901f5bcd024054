"""The README's recipe, over HTTP."""

from engine import connector, tokens
from server import Server
from support import MODEL, wait_until

README = {
    "kv_connector": "KvdockConnector",
    "kv_connector_module_path": "kvdock.vllm",
    "kv_role": "kv_both",
}
BLOCK = 128
FACTS = [
    f"Shelf {n} of the warehouse holds {37 * n % 101} boxes of part {n * n}." for n in range(80)
]
QUESTIONS = [
    "Describe this warehouse.",
    "How would you count the boxes?",
    "What could go wrong?",
    "Sum up what we have said.",
]


def chat(servers):
    """Each turn brings more facts, and goes to the next server as soon as the last is answered."""
    messages, turns = [], []
    for turn, question in enumerate(QUESTIONS):
        messages.append({"role": "user", "content": " ".join([*FACTS[turn::6], question])})
        server = servers[turn % len(servers)]
        turns.append(server.generate("chat/completions", messages=messages, max_tokens=48))
        messages.append({"role": "assistant", "content": turns[-1]["message"]["content"]})
    return turns


def test_a_chat_that_alternates_between_two_servers_hits_on_all_that_came_before(node):
    with Server(MODEL, None) as plain:
        right = chat([plain])
    local = {"KVDOCK_SERVER": node.address, "KVDOCK_TOKEN_FILE": node.token_file}
    with (
        Server(MODEL, README, environment=local) as one,
        Server(MODEL, README, environment=local) as other,
    ):
        turns = chat([one, other])
        assert [turn["token_ids"] for turn in turns] == [turn["token_ids"] for turn in right]
        # A reply's last token has no KV.
        before = [(turn["total_tokens"] - 1) // BLOCK * BLOCK for turn in turns[:-1]]
        assert [turn["cached"] for turn in turns] == [0, *before]
        # The first server had the first turn itself, and the second the second.
        wait_until(lambda: one.metric("kvdock_hit_tokens_total") == before[1] - before[0])
        assert other.metric("kvdock_hit_tokens_total") == before[0] + before[2] - before[1]
        assert (other.metric("kvdock_load_seconds_count"), other.metric("kvdock_off")) == (2, 0)

        node.kill()
        assert [turn["token_ids"] for turn in chat([other])] == [t["token_ids"] for t in right]


def test_a_server_whose_cache_is_off_says_so_before_its_first_request(model, node):
    flags = [f"--tokenizer={MODEL}", "--runner=pooling"]
    with Server(model, connector(node.address, node), *flags) as server:
        wait_until(lambda: server.metric("kvdock_off", 'reason="model"') == 1)
        assert server.metric("kvdock_off") == 1
        server.ask("v1/embeddings", {"input": tokens(1, 300)})
    assert node.stat("put.ok") == 0
