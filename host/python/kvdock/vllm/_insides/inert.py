"""The config fields that are known to leave the KV alone, but for rounding.

Every field that is not named here is part of the identity, so a field that a release adds splits
the cache until someone has read what it does. A name may be a pattern.
"""

INERT: dict[str, str] = {
    # The last two are covered apart: one with each adapter, and one if the draft keeps state.
    "VllmConfig": """
        observability_config logging_config profiler_config watchdog_config shutdown_timeout
        instance_id kv_transfer_config kv_events_config ec_transfer_config ec_events_config
        ec_manager_config weight_transfer_config model_share_config offload_config
        structured_outputs_config reasoning_config watermark_config aux_output_config
        compilation_config optimization_level performance_mode num_hash_lookahead_tokens
        lora_config speculative_config
    """,
    # The paths are covered by the content behind them, the overrides by their effect on
    # `hf_config`, and the length wherever RoPE depends on it.
    "ModelConfig": """
        model model_weights revision tokenizer tokenizer_revision hf_config_path hf_overrides
        config_format max_model_len original_max_model_len spec_target_max_model_len
        served_model_name hf_token seed tokenizer_mode skip_tokenizer_init enable_prompt_embeds
        allowed_local_media_path allowed_media_domains allow_deprecated_quantization
        enforce_eager disable_cascade_attn return_sampling_mask max_logprobs logprobs_mode
        use_fp64_gumbel enable_trace_replay generation_config override_generation_config
        logits_processors masked_token_ids io_processor_plugin renderer_num_workers
        enable_sleep_mode sleep_* enable_nccl_comm_suspend enable_cumem_allocator
        checkpoint_prepare_on_startup runner
    """,
    # Each worker describes its real blocks, which covers their sizes and layout.
    "CacheConfig": """
        block_size user_specified_block_size _block_size_resolved kv_cache_layout
        effective_attention_block_size hash_block_size cache_hit_alignment_tokens
        prefix_match_unit mamba_block_size enable_prefix_caching prefix_caching_hash_algo
        prefix_cache_retention_interval enable_mamba_shared_prefix_checkpoint
        gpu_memory_utilization num_gpu_blocks_override num_gpu_blocks num_cpu_blocks
        kv_cache_size_tokens kv_cache_max_concurrency kv_cache_memory_bytes kv_offloading_*
        simple_cpu_offload_num_blocks enable_extensible_kv_cache _extensible_kv_cache_resolved
    """,
    # Each worker says which heads it holds, or else how many ranks there are.
    "ParallelConfig": """
        tensor_parallel_size
        data_parallel_* _data_parallel_* dp_sync_interval disable_nccl_for_dp_synchronization
        rank world_size node_rank nnodes master_addr master_port _coord_store_port _api_process_*
        distributed_executor_backend worker_cls worker_extension_cls placement_group ray_*
        numa_bind* _numa_bind_auto assigned_physical_gpu_ids max_parallel_loading_workers
        *_timeout_seconds disable_custom_all_reduce enable_shm_tensor_arena
        enable_expert_parallel enable_ep_weight_filter expert_placement_strategy enable_eplb
        eplb_config all2all_backend _all2all_backend_auto_one_sided mori_ep_v2
        enable_elastic_ep elastic_ep_max_dp_size enable_fault_tolerance fault_tolerance_config
        enable_dbo ubatch_size dbo_* enable_batch_sharded_sampling
        dcp_* cp_kv_cache_interleave_size _allow_auto_resolve_cp_interleave_size
    """,
    "SchedulerConfig": """
        max_num_* max_async_kv_loads_per_step long_prefill_token_threshold* policy watermark
        enable_chunked_prefill disable_chunked_mm_input encoder_cache_size stream_interval
        scheduler_reserve_full_isl prefill_schedule_interval async_scheduling*
        cache_aware_admission_* pp_microbatch_min_tokens enable_prefill_hold prefill_hold_*
        disable_hybrid_kv_cache_manager
    """,
    "LoadConfig": """
        download_dir safetensors_* shuffle_safetensors_files release_weight_page_cache
        use_tqdm_on_load device pt_load_map_location
    """,
    "KernelConfig": "ir_op_priority enable_*_autotune enable_*_warmup",
    "AttentionConfig": "*_for_cuda_graph",
    "MultiModalConfig": """
        limit_per_prompt enable_mm_embeds mm_processor_cache_* mm_shm_cache_* mm_tensor_ipc
        mm_ipc_gpu_memory_gb mm_encoder_tp_mode interleave_mm_strings skip_mm_profiling
        allow_missing_mm_embeddings mm_encoder_fp8_scale_save_*
    """,
    "LoRAConfig": """
        max_lora_rank max_expert_lora_rank max_loras max_cpu_loras fully_sharded_loras
        specialize_active_lora default_mm_loras split_k_reduction
    """,
    # These choose and judge the draft's tokens, which its stored KV does not depend on.
    "SpeculativeConfig": """
        model revision max_model_len enforce_eager target_model_config target_parallel_config
        num_speculative_tokens num_speculative_tokens_per_batch_size rejection_sample_method
        synthetic_acceptance_* enable_adaptive_verification draft_sample_method
        draft_temperature_scale use_local_argmax_reduction draft_lm_head_quantization
        disable_padded_drafter_batch disable_eagle_block_drop disable_lookahead_block_hashes
        prompt_lookup_* suffix_decoding_* fly_* draft_enable_eplb
        resolved_draft_num_redundant_experts draft_tensor_parallel_size
    """,
}
