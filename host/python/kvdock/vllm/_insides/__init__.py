"""All that the connector knows of vLLM's insides, read into the connector's own types.

No name is read with a default, so one that has gone raises, and that turns the cache off. Where
releases differ, the code asks `release.is_at_least`. Only `interface` imports vLLM's modules when
it is itself imported, so that the connector can load into a release that it does not know.
"""
