"""The options of vLLM that set nothing here, each with the kind of value that it takes.

An option is in `WITHOUT_EFFECT` only if ignoring it changes no answer. A name is a switch, unless
it ends in `=` for one value, `{}` for a JSON object or `...` for several values.
"""

# The reason for each group of options that are accepted with a note.
WITHOUT_EFFECT = {
    "the kernels are chosen for each device": """
        attention_backend= attention_config{} moe_backend= linear_backend= mamba_backend=
        gdn_prefill_backend= mm_encoder_attn_backend= kernel_config{} enable_flashinfer_autotune
        disable_cascade_attn kv_sharing_fast_prefill performance_mode=""",
    "nothing is compiled; graphs.batch_sizes and graphs.token_counts size the CUDA graphs": """
        compilation_config{} optimization_level= cudagraph_capture_sizes...
        max_cudagraph_capture_size=""",
    "each rank holds a slice of every expert in its stage's layers, and workers share none": """
        enable_expert_parallel enable_eplb eplb_config{} expert_placement_strategy=
        enable_ep_weight_filter all2all_backend= enable_dbo""",
    "a worker's ranks split the work in one way, which --tensor-parallel-size sets": """
        decode_context_parallel_size= dcp_comm_backend= mm_encoder_tp_mode= fully_sharded_loras""",
    "ranks use NCCL alone": "disable_custom_all_reduce",
    "Ray places the ranks": "distributed_executor_backend= data_parallel_backend=",
    "a GPU's next step is always built while one runs": "async_scheduling",
    "prompts are always chunked, which changes no answer": """
        enable_chunked_prefill long_prefill_token_threshold= disable_chunked_mm_input""",
    "a request's priority always counts": "scheduling_policy=",
    "tokens are streamed as soon as the client can take them": "stream_interval=",
    "the cache's layout follows from the model's layers": """
        disable_hybrid_kv_cache_manager mamba_cache_mode= mamba_block_size=
        prefix_caching_hash_algo=""",
    "kv_host_gb sets the host memory for KV": "swap_space= kv_offloading_backend=",
    "images.feature_cache_mb sizes the cache of images": """
        mm_processor_cache_gb= mm_processor_cache_type= mm_shm_cache_max_object_size_mb=
        skip_mm_profiling""",
    "a request with a video is refused": "video_pruning_rate=",
    "there is one loader for each kind of file": """
        safetensors_load_strategy= model_loader_extra_config{} max_parallel_loading_workers=
        use_tqdm_on_load""",
    "adapters that are not resident are read from their files": "max_cpu_loras=",
    "a model's own code is never run": "trust_remote_code code_revision=",
    "tool calls are always parsed": "enable_auto_tool_choice",
    "the chat template tells the format, and no plugin is run": """
        reasoning_parser_plugin= tool_parser_plugin=""",
    "the template is given the form of content that it takes": "chat_template_content_format=",
    "llguidance enforces every grammar": "guided_decoding_backend=",
    "a request without a seed gets a random one": "seed=",
    "the key routers sets how many processes serve HTTP": "api_server_count=",
    "each request is logged without its text, unless log_requests is false": """
        enable_log_requests disable_log_requests disable_uvicorn_access_log max_log_len=""",
    "a model can always sleep": "enable_sleep_mode",
    "no statistics are logged": "disable_log_stats",
    "--log-level sets what is logged": "uvicorn_log_level=",
    "/docs needs no network": "enable_offline_docs",
    "usage always has cached_tokens": "enable_prompt_tokens_details",
    "every response has x-request-id": "enable_request_id_headers",
}

# What to do in place of each group of options that are refused.
REFUSED = {
    "deploy on a Ray cluster, which places the workers and ranks on its nodes": """
        nnodes= node_rank= master_addr= master_port= headless data_parallel_address=
        data_parallel_rpc_port= data_parallel_size_local= data_parallel_rank=
        data_parallel_start_rank= data_parallel_hybrid_lb data_parallel_external_lb""",
    "use --quantization or --tensor-parallel-size to fit": "cpu_offload_gb=",
    "set kv_cache_gb": "num_gpu_blocks_override=",
    "set max_waiting_requests": "max_num_queued_reqs=",
    "a model keeps its own windows; --hf-overrides can change them": "disable_sliding_window",
    "send images as data: URLs": "allowed_local_media_path=",
    "an encoder pools as its files say": "pooler_config{}",
    "send token ids or text": "enable_prompt_embeds enable_mm_embeds",
    "set $HF_HUB_CACHE": "download_dir=",
    "set $HF_TOKEN": "hf_token=",
    "put its files in the model's folder; a GGUF file has its own": """
        tokenizer= tokenizer_revision= hf_config_path=""",
    "put a proxy in front of the server": "middleware= uds=",
    "plugins are not run": """
        logits_processors... worker_cls= worker_extension_cls= scheduler_cls=
        io_processor_plugin= additional_config{}""",
    "the client runs every tool": "tool_server=",
    "a template is a program, so give it with --chat-template": "trust_request_chat_template",
    "send it as a request field": "return_tokens_as_token_ids",
}
