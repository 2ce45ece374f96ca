"""The commands that time: each lists its cases, and `contest` checks and measures every variant of them."""
