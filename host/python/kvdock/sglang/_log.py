"""The package's logger."""

import logging

logger = logging.getLogger("kvdock.sglang")
