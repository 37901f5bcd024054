"""The classes that vLLM offers to connectors, which every release has."""

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

__all__ = [
    "KVConnectorBase_V1",
    "KVConnectorPromMetrics",
    "KVConnectorRole",
    "KVConnectorStats",
    "SupportsHMA",
    "register",
]


def register(connector: type) -> None:
    """A `MultiConnector` finds the owner of statistics by name alone, and raises if it cannot."""
    try:
        KVConnectorFactory.get_connector_class_by_name(connector.__name__)
    except ValueError:
        name = connector.__name__
        KVConnectorFactory.register_connector(name, connector.__module__, name)
