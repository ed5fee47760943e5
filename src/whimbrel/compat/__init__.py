"""Other servers' protocols and habits, for the programs that were written against them."""
