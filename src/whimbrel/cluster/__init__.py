"""Which worker: engine processes, their supervision, and the routing of requests to them."""
