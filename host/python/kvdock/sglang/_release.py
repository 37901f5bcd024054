"""The releases of SGLang whose ways to change the weights this package has been checked against."""

import importlib.metadata

KNOWN = "1.0"


def installed() -> str:
    return importlib.metadata.version("sglang")


def is_known() -> bool:
    return installed().startswith(f"{KNOWN}.")
