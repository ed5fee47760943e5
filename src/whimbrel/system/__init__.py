"""The machine: its cores, its memory, child processes and the cache folder."""
