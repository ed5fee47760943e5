"""For routers and callers outside: NVIDIA Dynamo's block hashes and routes, and its and vLLM's KV events.

The cluster's own routing uses none of this.
"""
