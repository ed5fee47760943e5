"""Tool calls: what a request asks for, the ways that models write them, and which of those a template shows."""
