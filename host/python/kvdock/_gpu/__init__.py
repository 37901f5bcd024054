"""What only an accelerator runs. None of it depends on an engine."""
