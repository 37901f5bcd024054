"""A vLLM plugin. With this folder on PYTHONPATH, a CPU may schedule asynchronously, as GPUs do."""


def allow():
    from vllm.platforms.cpu import CpuPlatform

    check = CpuPlatform.check_and_update_config

    def keep_the_choice(config):
        choice = config.scheduler_config.async_scheduling
        check(config)
        config.scheduler_config.async_scheduling = choice

    CpuPlatform.check_and_update_config = staticmethod(keep_the_choice)
