"""What each kind of request to a scheduler can do to the meaning of its KV."""

import enum
from typing import Any

from sglang.srt.runtime_context import get_exec


class Effect(enum.Enum):
    NONE = enum.auto()
    PROMPT = enum.auto()
    WEIGHTS = enum.auto()
    # Brings released memory back, so that the weights can be read again.
    RESUME = enum.auto()
    VERSION = enum.auto()
    ADAPTERS = enum.auto()


_KINDS = {
    Effect.PROMPT: """
        TokenizedGenerateReqInput TokenizedEmbeddingReqInput BatchTokenizedGenerateReqInput
        BatchTokenizedEmbeddingReqInput
    """,
    Effect.RESUME: "ResumeMemoryOccupationReqInput",
    Effect.VERSION: "UpdateWeightVersionReqInput",
    Effect.ADAPTERS: """
        LoadLoRAAdapterReqInput LoadLoRAAdapterFromTensorsReqInput UnloadLoRAAdapterReqInput
    """,
    Effect.NONE: """
        FlushCacheReqInput CheckpointReqInput ClearHiCacheReqInput UpdateCacheLinkerReqInput
        AttachHiCacheStorageReqInput DetachHiCacheStorageReqInput AbortReq OpenSessionReqInput
        CloseSessionReqInput ReleaseUocrDocReqInput InitWeightsUpdateGroupReqInput
        DestroyWeightsUpdateGroupReqInput InitWeightsSendGroupForRemoteInstanceReqInput
        SendWeightsToRemoteInstanceReqInput GetWeightsByNameReqInput SlowDownReqInput
        PdRoleSwitchReqInput ProfileReq FreezeGCReq ShutdownReq GetInternalStateReq
        SetInternalStateReq GetHiCacheL3LayoutReq ExpertDistributionReq PauseGenerationReqInput
        ContinueGenerationReqInput ConfigureLoggingReq ScaleElasticEPReqInput
        AddExternalCorpusReqInput RemoveExternalCorpusReqInput ListExternalCorporaReqInput
    """,
}
_EFFECTS = {kind: effect for effect, kinds in _KINDS.items() for kind in kinds.split()}


def effect_of(request: Any) -> Effect:
    """A request is taken to change the weights unless it is known not to."""
    kind = type(request).__name__
    if kind == "CheckWeightsReqInput":
        is_harmless = request.action in ("snapshot", "compare", "checksum", "raw_checksum")
    elif kind == "RpcReqInput":
        is_harmless = request.method in ("save_remote_model", "save_sharded_model")
    elif kind == "ReleaseMemoryOccupationReqInput":
        features = get_exec().features
        are_kept = features.enable_weights_cpu_backup or not features.enable_memory_saver
        is_harmless = are_kept or (bool(request.tags) and "weights" not in request.tags)
    else:
        return _EFFECTS.get(kind, Effect.WEIGHTS)
    return Effect.NONE if is_harmless else Effect.WEIGHTS
