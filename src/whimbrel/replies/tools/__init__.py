"""Tool calls: what a request asks for, and one file for each way that models write them."""
