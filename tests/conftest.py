import os

import torch

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# The suite runs in parallel processes, which would fight over threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
