"""Names a model by its files and its config, for any engine. Nothing here imports one."""
