"""Training: `run.train` sets a run up, and `loop.fit` is the loop."""
