"""One processor a family: how its media become tokens and tensors. `base.py` is the interface."""
