"""Measures kvdock beside its peers and the machine's limit."""
