"""One real step of the 8-bit optimizer: `trial_step.py DEVICE`"""

import sys

import torch

_RATE = 0.125
_SIZE = 1 << 14  # Below 4,096 elements, bitsandbytes keeps 32-bit state and runs another kernel.


def step(device: str) -> None:
    from bitsandbytes.optim.adamw import AdamW8bit

    # Two, because bitsandbytes remembers by position that an earlier run's embeddings had 32-bit state.
    parameters = [torch.nn.Parameter(torch.zeros(_SIZE, device=device)) for _ in range(2)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    AdamW8bit(parameters, lr=_RATE).step()
    weights = torch.cat([parameter.detach() for parameter in parameters])
    # Adam's first step moves each weight by the learning rate.
    if not torch.allclose(weights, torch.full_like(weights, -_RATE), rtol=0.1):
        raise RuntimeError(f"a step that should give {-_RATE} gave {weights.mean().item():.3g}")


if __name__ == "__main__":
    step(sys.argv[1])
