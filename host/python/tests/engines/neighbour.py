"""Another connector, which promises tokens and never delivers them."""

import copy

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

# It promises so many tokens, once, to each request whose prompt starts with the mark.
MARK, PROMISED = 7, 256


def beside(ours, is_first=False, is_async=False):
    theirs = {
        "kv_connector": "Unreliable",
        "kv_connector_module_path": "neighbour",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"is_async": is_async},
    }
    return together([ours, theirs] if is_first else [theirs, ours])


def together(connectors):
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": copy.deepcopy(connectors)},
    }


class Unreliable(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._is_async = self._kv_transfer_config.kv_connector_extra_config["is_async"]
        self._promised, self._lost = set(), {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_due = request.prompt_token_ids[0] == MARK and request.request_id not in self._promised
        if is_due and num_computed_tokens < PROMISED < request.num_tokens:
            self._start = num_computed_tokens
            return PROMISED - num_computed_tokens, self._is_async
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            size = self._vllm_config.cache_config.block_size
            self._promised.add(request.request_id)
            own = blocks.get_block_ids()[0]
            self._lost[request.request_id] = own[self._start // size : PROMISED // size]

    def build_connector_meta(self, scheduler_output):
        lost, self._lost = self._lost, {}
        return [lost]

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def start_load_kv(self, forward_context, **_):
        self._lost |= self._get_connector_metadata()[0]

    def get_finished(self, finished_req_ids):
        return None, set(self._lost) if self._is_async else None

    def get_block_ids_with_load_errors(self):
        lost, self._lost = self._lost, {}
        return {block for blocks in lost.values() for block in blocks}

    def wait_for_layer_load(self, layer_name): ...
    def save_kv_layer(self, *_, **__): ...
    def wait_for_save(self): ...
