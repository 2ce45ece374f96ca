import pytest
import torch


@pytest.fixture
def batch():
    """Two five-channel frames, the second of them background."""
    boxes = torch.tensor([[4.0, 6, 24, 50], [30, 20, 60, 44]])
    targets = [
        {"boxes": boxes, "labels": torch.tensor([0, 1])},
        {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long)},
    ]
    return torch.rand(2, 5, 64, 64), targets
