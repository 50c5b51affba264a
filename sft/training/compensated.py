"""flashoptim's AdamW: 8-bit moments, and for each bf16 weight 8 more bits that keep what rounding would drop."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from flashoptim import FlashAdamW
from flashoptim.optimizers import _MaybeQuantizedTensor

from sft.training.adamw_kernel import GROUP_SIZE, adamw_step

_MOMENTS = ("exp_avg", "exp_avg_sq")
_MAX_SCALED_GRADIENT = 2**15


class CompensatedAdamW(FlashAdamW):
    """Call `clip_gradients` before each step.

    The library scales its moments in fp16, where the gradients of a large model underflow. Adam's step is the
    same for any multiple of the gradients, and clipping bounds them, so they are scaled up as they are clipped.
    """

    def __init__(self, groups: list[dict[str, Any]], max_grad_norm: float, eps: float, **options: Any) -> None:
        self._limit, self._factor = max_grad_norm, 2.0 ** math.floor(math.log2(_MAX_SCALED_GRADIENT / max_grad_norm))
        has_16_bit = any(p.dtype != torch.float32 for group in groups for p in group["params"])
        super().__init__(groups, eps=eps * self._factor, master_weight_bits=24 if has_16_bit else None, **options)

    def make_state(self) -> None:
        """Call before the first step. Made later, it would keep the gradients' blocks allocated."""
        for parameter, group in self._parameters():
            self._ensure_state_initialized(parameter, group)

    def clip_gradients(self, norm: torch.Tensor | None = None) -> torch.Tensor:
        """Returns their norm. For sharded gradients, give that of all ranks as `norm`.

        The next step scales them as it reads them, which saves a pass over all of them.
        """
        gradients = [parameter.grad for parameter, _ in self._parameters() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients) if norm is None else norm
        self._gradient_scale = (self._limit / (norm.float() + 1e-6)).clamp(max=1) * self._factor
        return norm

    def _ensure_state_initialized(self, p: torch.Tensor, hparams: dict[str, Any]) -> None:
        """The library would quantize zeros, with a kernel that it tunes anew for each size of weight."""
        if not self.state[p]:
            for name, spec in self.quantized_state_spec.items():
                moment = _MaybeQuantizedTensor(None, signed=spec.signed, sqrt=spec.sqrt, softsign=spec.softsign)
                moment._quantized = torch.zeros_like(p, dtype=torch.int8 if spec.signed else torch.uint8)
                moment._scales = p.new_zeros(math.ceil(p.numel() / GROUP_SIZE), dtype=torch.float16)
                self.state[p][name] = moment
            super()._ensure_state_initialized(p, hparams)

    def _do_step(
        self, param: torch.Tensor, grad: torch.Tensor, errors: torch.Tensor | None, param_state: Any, hparams: Any
    ) -> None:
        step = int(param_state["step"].add_(1))
        moments = [part for name in _MOMENTS for part in (param_state[name].quantized, param_state[name].scales)]
        adamw_step(param, errors, grad, self._gradient_scale, moments, hparams, step)

    def state_tensors(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        state = self.state.get(parameter, {})
        found = {name: value for name, value in state.items() if name not in _MOMENTS}
        if state:
            for name in _MOMENTS:
                found |= state[name].state_dict(name, allow_quantized=True)
        return found

    # The library saves and loads through bf16 copies on the GPU, for which a full GPU has no room.

    def state_dict(self) -> dict[str, Any]:
        states = {index: self.state_tensors(parameter) for index, (parameter, _) in enumerate(self._parameters())}
        return torch.optim.Optimizer.state_dict(self) | {"state": {i: state for i, state in states.items() if state}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        torch.optim.Optimizer.load_state_dict(self, saved | {"state": {}})
        for index, (parameter, group) in enumerate(self._parameters()):
            if index in saved["state"]:
                self._ensure_state_initialized(parameter, group)
                for name, tensor in self.state_tensors(parameter).items():
                    tensor.copy_(saved["state"][index][name])

    def _parameters(self) -> Iterator[tuple[torch.Tensor, dict[str, Any]]]:
        return ((parameter, group) for group in self.param_groups for parameter in group["params"])


def compile_kernels(dtype: torch.dtype) -> None:
    """Otherwise the first step would wait for Triton."""
    weight = torch.zeros(1024, dtype=dtype, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = CompensatedAdamW([{"params": [weight]}], 1.0, 1e-8)
    optimizer.clip_gradients()
    optimizer.step()
