"""How quantized checkpoints store their weights, each translated without loss into `blocks.Blocks`."""
