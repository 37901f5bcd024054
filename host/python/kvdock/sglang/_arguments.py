"""The server's arguments and variables that can change the KV: all that are not listed here."""

import os
from fnmatch import fnmatchcase
from typing import Any

from sglang.srt.runtime_context import get_context

# No patterns, so that an argument that SGLang adds counts until someone has looked at it.
_HARMLESS = {
    # `_origin` and `_adapters` name what these lead to, by content.
    "named elsewhere": """
        model_path revision tokenizer_path download_dir context_length json_model_override_args
        speculative_draft_model_path speculative_draft_model_revision
        enable_lora enable_lora_overlap_loading max_lora_rank lora_target_modules lora_paths
        max_host_loras max_device_loras device_lora_eviction_policy lora_backend
        max_lora_chunk_size experts_shared_outer_loras lora_use_virtual_experts
        lora_strict_loading lora_drain_wait_threshold
    """,
    "placement": """
        base_gpu_id gpu_id_step random_seed watchdog_timeout soft_watchdog_timeout sleep_on_idle
        use_ray custom_sigquit_handler numa_node gc_threshold gc_freeze_on_idle_secs nccl_port
        dist_timeout dist_init_addr gated_launch_port nnodes node_rank dp_size load_balance_method
        enable_p2p_check pp_max_micro_batch_size pp_async_batch_depth pre_warm_nccl
        mooncake_ib_device enable_memory_saver enable_weights_cpu_backup
        enable_draft_weights_cpu_backup
    """,
    "loading": """
        weight_loader_disable_mmap weight_loader_prefetch_checkpoints model_checksum
        weight_loader_prefetch_num_threads weight_loader_drop_cache_after_load
        remote_instance_weight_loader_seed_instance_ip engine_info_bootstrap_port
        remote_instance_weight_loader_seed_instance_service_port weight_cache_socket
        remote_instance_weight_loader_send_weights_group_ports weight_cache_timeout
        checkpoint_engine_wait_weights_before_ready
    """,
    "disaggregation": """
        disaggregation_mode disaggregation_transfer_backend disaggregation_bootstrap_port
        disaggregation_ib_device disaggregation_enable_kv_checksum encoder_urls
        encoder_bootstrap_port encoder_register_urls
    """,
    "scheduling": """
        mem_fraction_static max_running_requests max_running_requests_cap max_queued_requests
        _max_running_requests_explicitly_set max_total_tokens chunked_prefill_size
        prefill_decode_interval prefill_decode_interval_min_bs enable_dynamic_chunking
        max_prefill_tokens prefill_max_requests schedule_policy shortest_prefill_aging_factor
        uniboost_gamma enable_uniboost_gamma_ada enable_priority_scheduling
        disable_priority_preemption default_priority_value abort_on_priority_when_disabled
        schedule_low_priority_values_first priority_scheduling_preemption_threshold
        retraction_policy schedule_conservativeness swa_full_tokens_ratio
        _swa_full_tokens_ratio_explicitly_set disable_overlap_schedule
        num_continuous_decode_steps scheduler_recv_interval enable_mixed_chunk
        max_mamba_cache_size mamba_full_memory_ratio enable_prefill_delayer
        prefill_delayer_max_delay_passes prefill_delayer_token_usage_low_watermark
        prefill_delayer_forward_passes_buckets prefill_delayer_wait_seconds_buckets
        prefill_delayer_queue_min_ratio prefill_delayer_max_delay_ms prefill_delayer_mode
        prefill_delayer_fill_ratio prefill_delayer_stall_ticks prefill_delayer_ttft_ticks
        prefill_delayer_kv_high_watermark min_free_slots_delay
    """,
    "graphs": """
        cuda_graph_config cuda_graph_backend_decode cuda_graph_backend_prefill
        cuda_graph_max_bs_decode cuda_graph_max_bs_prefill cuda_graph_max_seq_len_prefill
        cuda_graph_bs_decode cuda_graph_bs_prefill cuda_graph_prefill_max_context
        disable_prefill_cuda_graph disable_decode_cuda_graph disable_cuda_graph
        disable_cuda_graph_padding enable_profile_cuda_graph cuda_graph_persistence
        cuda_graph_persistence_config enable_cudagraph_gc debug_cuda_graph torch_compile_max_bs
    """,
    "caching": """
        radix_eviction_policy _radix_eviction_policy_explicitly_set radix_eviction_policy_config
        enable_session_radix_cache hicache_host_memory_mode hicache_ratio hicache_size
        hicache_host_memory_fraction hicache_write_policy hicache_io_backend
        hicache_storage_backend hicache_storage_backend_extra_config
        hicache_storage_prefetch_policy hicache_storage_prefetch_retry_poll_interval
        hicache_storage_prefetch_retry_max_attempts
    """,
    "sampling": """
        sampling_backend grammar_backend mlx_enable_sampling enable_fp32_lm_head
        enable_custom_logit_processor sampling_mask_max_tokens sampling_defaults
        preferred_sampling_params constrained_json_whitespace_pattern
        constrained_json_disable_any_whitespace constrained_json_max_whitespace_cnt
        enable_watermark watermark_algorithm watermark_config watermark_key watermark_key_b
        watermark_context_window watermark_mixing_probability watermark_max_probability
        watermark_default_enabled watermark_enforce_all watermark_keys watermark_ngram_len
        watermark_num_candidates watermark_context_history_size watermark_skip_first_ngram_calls
        speculative_accept_threshold_single speculative_accept_threshold_acc spec_trace_dir
    """,
    # A page's key has the token ids, however they were made.
    "text": """
        tokenizer_mode tokenizer_backend tokenizer_worker_num detokenizer_worker_num
        skip_tokenizer_init chat_template trust_request_chat_template hf_chat_template_name
        completion_template reasoning_parser default_chat_template_kwargs strip_thinking_cache
        enable_strict_thinking tool_call_parser tool_server allow_auto_truncate
        enable_dynamic_batch_tokenizer dynamic_batch_tokenizer_batch_size
        dynamic_batch_tokenizer_batch_timeout enable_tokenizer_batch_encode
        disable_tokenizer_batch_decode
    """,
    "media": """
        mm_processor_worker_num mm_io_worker_num allowed_media_domains allow_private_media_hosts
        allowed_local_media_paths media_url_max_file_size_mb media_url_timeout
        allow_local_media_files mm_preprocess_cache_size_mb limit_mm_data_per_request
        mm_feature_transport
    """,
    "serving": """
        host port fastapi_root_path enable_http_worker_reuseport grpc_mode grpc_port
        grpc_response_timeout_secs grpc_worker_threads sidecar sidecar_args skip_server_warmup
        warmups checkpoint_prepare_on_startup enable_http2 http2_max_concurrent_streams
        http2_initial_connection_window_size ssl_keyfile ssl_certfile ssl_ca_certs
        ssl_keyfile_password enable_ssl_refresh api_key admin_api_key served_model_name
        weight_version enable_prefill_weight_versions enable_response_store file_storage_path
        enable_cache_report return_input_ids return_output_ids asr_max_buffer_seconds
        asr_max_concurrent_sessions stream_interval batch_notify_size enable_streaming_session
        stream_response_default_include_usage incremental_streaming_output
    """,
    "observing": """
        log_level log_level_http log_requests log_requests_level log_requests_format
        log_requests_target log_schedule_decisions uvicorn_access_log_exclude_prefixes
        crash_dump_folder enable_metrics enable_mfu_metrics enable_metrics_for_all_schedulers
        load_snapshot_publish_interval tokenizer_metrics_custom_labels_header
        tokenizer_metrics_allowed_custom_labels extra_metric_labels bucket_time_to_first_token
        bucket_inter_token_latency bucket_e2e_request_latency prompt_tokens_buckets
        generation_tokens_buckets gc_warning_threshold_secs decode_log_interval
        enable_request_time_stats_logging kv_events_config load_publish_endpoint
        enable_forward_pass_metrics forward_pass_metrics_worker_id forward_pass_metrics_ipc_name
        enable_trace trace_modules otlp_traces_endpoint otlp_service_name export_metrics_to_file
        export_metrics_to_file_dir stat_loggers enable_layerwise_nvtx_marker
    """,
}
_HARMLESS_ARGUMENTS = {name for names in _HARMLESS.values() for name in names.split()}
# What follows `SGLANG_`. Kubernetes sets the first three for a service of such a name.
_HARMLESS_VARIABLES = (
    *("*SERVICE_HOST", "PORT*", "*_PORT*", "RUN_ID", "DP_RANK", "HOST_IP", "LOCAL_IP_NIC", "ZMQ_*"),
    *("*_TIMEOUT*", "*CACHE_DIR", "*API_KEY", "LOG_*", "LOGGING_*", "OTLP_*", "TRACE_*"),
    *("PROFILE_*", "TORCH_PROFILER_DIR", "BUILD_*", "IMAGE_TAG", "DISAGGREGATION_*", "HUGEPAGE_*"),
    *("*NUMA_BIND*", "SET_CPU_AFFINITY", "CPU_OMP_THREADS_BIND", "IS_FIRST_RANK_ON_NODE"),
    *("RAY_BUNDLE_INDICES", "DISTRIBUTED_INIT_METHOD_OVERRIDE", "ONE_VISIBLE_DEVICE_PER_PROCESS"),
)


def arguments() -> dict[str, Any]:
    """As SGLang resolved them, so a default that depends on the hardware counts too."""
    resolved = get_context().resolved_server_args_dict()
    return {name: value for name, value in resolved.items() if name not in _HARMLESS_ARGUMENTS}


def variables() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("SGLANG_", "SGL_"))
        and not any(fnmatchcase(name.partition("_")[2], each) for each in _HARMLESS_VARIABLES)
    }
