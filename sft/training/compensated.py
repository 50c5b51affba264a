"""flashoptim's AdamW: 8-bit moments, and for each bf16 weight 8 more bits that keep what rounding would drop.

A norm's weights lie near 1, where even those bits are about as coarse as an update, so they follow fp32 less closely.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from flashoptim import FlashAdamW
from flashoptim.optimizers import _MaybeQuantizedTensor

from sft.errors import InputError
from sft.sampling.fixed_memory import ALIGNMENT
from sft.sampling.host_memory import PinnedPool
from sft.training.adamw_kernel import GROUP_SIZE, Operands, adamw_step
from sft.training.offloaded_state import StateBuffers, split_into_chunks

_MOMENTS = ("exp_avg", "exp_avg_sq")
_ERRORS = "error_bits"
_MAX_SCALED_GRADIENT = 2**15


class CompensatedAdamW(FlashAdamW):
    """Call `clip_gradients` before each step.

    The library scales its moments in fp16, where the gradients of a large model underflow. Adam's step is the
    same for any multiple of the gradients, and clipping bounds them, so they are scaled up as they are clipped.
    At least `bytes_in_ram` of the state stay in RAM, which changes no result.
    """

    def __init__(
        self, groups: list[dict[str, Any]], max_grad_norm: float, eps: float, bytes_in_ram: int = 0, **options: Any
    ) -> None:
        self._limit, self._factor = max_grad_norm, 2.0 ** math.floor(math.log2(_MAX_SCALED_GRADIENT / max_grad_norm))
        has_16_bit = any(p.dtype != torch.float32 for group in groups for p in group["params"])
        super().__init__(groups, eps=eps * self._factor, master_weight_bits=24 if has_16_bit else None, **options)
        self._in_ram = _first_parameters([parameter for parameter, _ in self._parameters()], bytes_in_ram)
        self._pinned = PinnedPool(sum(_byte_tensors(p) * (p.numel() + ALIGNMENT) for p in self._in_ram))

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

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            batches: dict[tuple[int, torch.dtype, int], list[Operands]] = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._ensure_state_initialized(parameter, group)
                    step, operands = int(self.state[parameter]["step"].add_(1)), self._operands(parameter)
                    batches[operands.weight.numel(), parameter.dtype, step].append(operands)
            for (size, _, step), batch in batches.items():
                if size:  # A shard may be empty.
                    self._step_batch(batch, group, step)

    def _step_batch(self, batch: list[Operands], group: dict[str, Any], step: int) -> None:
        if on_gpu := [operands for operands in batch if not operands.mean.is_cpu]:
            adamw_step(on_gpu, self._gradient_scale, group, step)
        if in_ram := [operands for operands in batch if operands.mean.is_cpu]:
            with closing(StateBuffers(*self._copy_streams)) as buffers:
                for chunk in chain.from_iterable(map(split_into_chunks, in_ram)):
                    with buffers.on_gpu(chunk) as operands:
                        adamw_step([operands], self._gradient_scale, group, step)

    @cached_property
    def _copy_streams(self) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
        return torch.cuda.Stream(), torch.cuda.Stream()

    def _operands(self, parameter: Any) -> Operands:
        state = self.state[parameter]
        weight, gradient = self._get_local_tensor(parameter), self._get_local_tensor(parameter.grad)
        assert weight.is_contiguous() and gradient.is_contiguous(), "the kernel takes each as one row"
        mean, root = (state[name] for name in _MOMENTS)
        return Operands(weight, gradient, mean.quantized, mean.scales, root.quantized, root.scales, state.get(_ERRORS))

    def _ensure_state_initialized(self, p: torch.Tensor, hparams: dict[str, Any]) -> None:
        """The library would quantize zeros, with a kernel that it tunes anew for each size of weight."""
        if not self.state[p]:
            for name, spec in self.quantized_state_spec.items():
                moment = _MaybeQuantizedTensor(None, signed=spec.signed, sqrt=spec.sqrt, softsign=spec.softsign)
                moment._quantized = self._zeros_like(p, torch.int8 if spec.signed else torch.uint8)
                moment._scales = p.new_zeros(math.ceil(p.numel() / GROUP_SIZE), dtype=torch.float16)
                self.state[p][name] = moment
            if hparams["master_bytewidth"] > p.itemsize:
                self.state[p][_ERRORS] = self._zeros_like(p, torch.int8)
            super()._ensure_state_initialized(p, hparams)

    def _zeros_like(self, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if parameter not in self._in_ram:
            return torch.zeros_like(parameter, dtype=dtype)
        piece = self._pinned.take(parameter.numel())
        if piece is None or not piece.is_pinned():
            raise InputError("There is too little free RAM for the optimizer's state. Free some, or use --lora.")
        return piece.view(dtype).view(parameter.shape)

    def state_tensors(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        state = self.state.get(parameter, {})
        found = {name: value for name, value in state.items() if name not in _MOMENTS}
        if state:
            for name in _MOMENTS:
                found |= state[name].state_dict(name, allow_quantized=True)
        return found

    # The library saves and loads through bf16 copies on the GPU, for which a full GPU has no room.

    def state_dict(self) -> dict[str, Any]:
        if self._in_ram:  # The last step may still be writing there.
            torch.cuda.synchronize()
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


def _first_parameters(parameters: list[torch.Tensor], state_bytes: int) -> set[torch.Tensor]:
    """The fewest from the start whose state, but for its scales, takes so much."""
    chosen: set[torch.Tensor] = set()
    for parameter in parameters:
        if state_bytes > 0:
            chosen.add(parameter)
            state_bytes -= _byte_tensors(parameter) * parameter.numel()
    return chosen


def _byte_tensors(parameter: torch.Tensor) -> int:
    return len(_MOMENTS) + (parameter.dtype != torch.float32)


def compile_kernels(dtype: torch.dtype) -> None:
    """Otherwise the first step would wait for Triton."""
    weight = torch.zeros(1024, dtype=dtype, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = CompensatedAdamW([{"params": [weight]}], 1.0, 1e-8)
    optimizer.clip_gradients()
    optimizer.step()
