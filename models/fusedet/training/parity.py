"""How far one training step through the Triton kernels is from the same step in PyTorch.

Without a GPU this runs as a process of its own, since Triton chooses its interpreter when it is first imported.
"""

import os
import subprocess
import sys
from typing import Any

import torch
from torch import Tensor

import fusedops
from fusedet.nets.zoo import create_model, family_of

SIZE = 64
# The interpreter takes minutes over a whole detector, so it gets one fused stage and few kernels elsewhere.
SMALL: dict[str, dict[str, Any]] = {
    "cmee": {"stages": [3], "width": 1 / 16},
    "trimodal": {"stages": [2], "backbone": "resnet10t"},
}
INTERPRETED_NORMS = 6  # of CSPDarknet's, which reaches its first residual
GRADIENT_TOLERANCE = 0.02  # a miscompiled kernel is off by far more, and a ReLU that rounding flips by less


def spare_the_interpreter(model: torch.nn.Module) -> None:
    """Leave most norms outside the fusion to PyTorch. One whose activation is hooked is not fused."""
    activations = [layer for layer in model.modules() if isinstance(layer, torch.nn.SiLU)]
    for activation in activations[INTERPRETED_NORMS:]:
        activation.register_forward_hook(lambda *_: None)


def step_differences(name: str, device: str) -> tuple[float, float]:
    """The relative differences of the loss, and of all the gradients as one vector."""
    torch.manual_seed(0)
    model = create_model(name, 2, size=SIZE, **SMALL[family_of(name)] if device == "cpu" else {}).to(device)
    if device == "cpu":
        spare_the_interpreter(model)
    images = torch.rand(2, len(model.config.channels), SIZE, SIZE, device=device)
    boxes = torch.tensor([[6.0, 8, 30, 52], [28, 20, 60, 44]], device=device)
    targets = [{"boxes": boxes, "labels": torch.arange(2, device=device)}] * 2

    def step(backend: str) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        with fusedops.use_backend(backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            loss = torch.stack(list(model(images, targets).values())).sum()
            gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    loss, gradients = ((ours - plain).norm() / plain.norm() for ours, plain in zip(step("triton"), step("torch")))
    return loss.item(), gradients.item()


def differences_in_interpreter(name: str) -> tuple[float, float]:
    command = [sys.executable, "-m", __name__, name]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"the kernels failed in Triton's interpreter:\n{done.stderr[-2000:]}")
    loss, gradients = done.stdout.split()[-2:]
    return float(loss), float(gradients)


if __name__ == "__main__":
    print(*step_differences(sys.argv[1], "cpu"))
