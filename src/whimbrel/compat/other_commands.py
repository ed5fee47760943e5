"""What to write in place of llama.cpp's and vLLM's flags, and of Ollama's commands. They are refused with this advice.

They are not taken as they stand, since few mean quite the same: llama.cpp's context is shared by its slots, for one.
"""

_SAMPLING = "give defaults with --override-generation-config, as in '{\"temperature\": 0.6}'"
_ADVICE_BY_FLAGS = {
    "-m -hf -hfr --hf-repo": "give the file, or OWNER/REPO:Q4_K_M, as the first argument",
    "-hff --hf-file": "name the model as OWNER/REPO:FILE.gguf",
    "-c --ctx-size": "use --max-model-len, which holds for each request",
    "-t": "use --threads",
    "-np --parallel": "use --max-num-seqs, or leave it out",
    "-b --batch-size -ub --ubatch-size": "use --max-num-batched-tokens",
    "-a --alias": "use --served-model-name",
    "-ngl --gpu-layers --n-gpu-layers": "use --device, and --max-gpu-memory to keep some weights off the GPU",
    "-mm": "use --mmproj",
    "--no-mmproj": "use --mmproj none",
    "--lora-scaled": "use --lora with --lora-scale",
    "--chat-template-file": "use --chat-template",
    "--chat-template-kwargs": "use --default-chat-template-kwargs",
    "--embedding --embeddings": "leave it out, or use --task embed",
    "--rerank --reranking": "leave it out, or use --task score",
    "--api-prefix": "use --root-path",
    "--media-path": "use --allowed-local-media-path",
    "--slot-save-path": "use --prompt-cache-dir",
    "--models-max": "use --max-loaded-models",
    "--sleep-idle-seconds": "use --idle-timeout",
    "--temp --temperature --top-k --top-p --min-p --repeat-penalty -n --n-predict": _SAMPLING,
    "-fa --flash-attn --jinja --metrics -cb --cont-batching": "leave it out, since that is always on",
    "-dp --data-parallel-size": "use --num-workers",
    "--speculative-config": "use --draft-model, or leave it out",
    "--cpu-offload-gb": "use --max-gpu-memory",
    "--download-dir": "set HF_HUB_CACHE",
    "--ssl-key-file --ssl-cert-file --ssl-keyfile --ssl-certfile": "put a proxy in front for TLS",
}
FLAG_ADVICE = {flag: advice for flags, advice in _ADVICE_BY_FLAGS.items() for flag in flags.split()}
COMMAND_ADVICE = {
    "run": "use `whimbrel chat MODEL`",
    "ls": "use `whimbrel list`",
    "ps": "a server's /v1/models says which models are loaded",
}
