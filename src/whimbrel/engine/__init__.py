"""What runs this step: the scheduler, its caches, the runner and sampling."""
