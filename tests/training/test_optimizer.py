import copy

import pytest
import torch

from sft.errors import InputError
from sft.sampling.offload import optimizer_tensors
from sft.settings import Settings
from sft.training import optimizer as choice
from tests.support import tiny


def chosen(monkeypatch, folder, dtype, saved=None, **trainer):
    monkeypatch.setattr(choice, "training_dtype", lambda: dtype)
    if saved is not None:
        (folder / "checkpoint-2").mkdir(exist_ok=True)
        torch.save({"param_groups": [saved]}, folder / "checkpoint-2/optimizer.pt")
        (folder / "checkpoint-4").mkdir(exist_ok=True)
        monkeypatch.setattr(choice, "is_resumable", lambda path: path.name == "checkpoint-2")
    return choice.optimizer_name(Settings(model="m", dataset="d", output_dir=folder, trainer=trainer))


def test_bf16_is_compensated_unless_the_user_chooses_or_turns_clipping_off(monkeypatch, tmp_path):
    assert chosen(monkeypatch, tmp_path, torch.bfloat16) == choice.COMPENSATED
    assert chosen(monkeypatch, tmp_path, torch.float32) == "adamw_8bit"
    assert chosen(monkeypatch, tmp_path, torch.bfloat16, optim="sgd") == "sgd"
    for limit in (0, "1e6", float("inf")):
        assert chosen(monkeypatch, tmp_path, torch.bfloat16, max_grad_norm=limit) == "adamw_8bit"


def test_a_resumed_run_keeps_its_optimizer_on_another_device(monkeypatch, tmp_path):
    assert chosen(monkeypatch, tmp_path, torch.bfloat16, {"lr": 1}) == "adamw_8bit"
    assert chosen(monkeypatch, tmp_path, torch.bfloat16, {"master_bytewidth": 3}) == choice.COMPENSATED
    with pytest.raises(InputError, match="needs a GPU with bf16"):
        chosen(monkeypatch, tmp_path, torch.float32, {"master_bytewidth": 3})


def compensated(weight):
    from sft.training.compensated import CompensatedAdamW

    return CompensatedAdamW([{"params": [weight]}], 1.0, 1e-8, lr=1e-5, weight_decay=0.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_new_state_is_zero_and_can_be_saved_and_loaded(monkeypatch, dtype):
    pytest.importorskip("triton")
    weight = torch.ones(7, 10, dtype=dtype, requires_grad=True)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)  # The library asks, and the state needs no kernel.
        optimizer, resumed = compensated(weight), compensated(weight)
    optimizer.make_state()
    state = optimizer.state_tensors(weight)
    assert not any(tensor.any() for tensor in state.values())
    assert state["exp_avg::scales"].shape == (3,) and ("error_bits" in state) == (dtype == torch.bfloat16)
    for tensor in state.values():
        tensor.fill_(3)
    resumed.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(resumed.state_tensors(weight), state, atol=0, rtol=0)


def take_steps(optimizer, weight, steps, size):
    for step in steps:
        noise = torch.randn(weight.shape, device="cuda", generator=torch.Generator("cuda").manual_seed(step))
        weight.grad = (size * (0.5 + noise)).bfloat16().to(weight.dtype)
        if isinstance(optimizer, torch.optim.AdamW):
            torch.nn.utils.clip_grad_norm_([weight], 1.0)
        else:
            optimizer.clip_gradients()
        optimizer.step()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1.0, 1e-4, 3e-7])
def test_steps_that_bf16_would_swallow_add_up_as_in_fp32_for_gradients_of_any_size(size):
    ours = torch.full((1 << 16,), 1 / 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    exact = ours.detach().float().requires_grad_()
    take_steps(compensated(ours), ours, range(300), size)
    take_steps(torch.optim.AdamW([exact], 1e-5, weight_decay=0), exact, range(300), size)
    assert (ours.float() - 1 / 64).mean().item() == pytest.approx((exact - 1 / 64).mean().item(), rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_saved_state_goes_on_bit_for_bit_and_all_of_it_can_be_offloaded(tmp_path, dtype):
    weight = torch.randn(5000, device="cuda").to(dtype).requires_grad_()
    optimizer = compensated(weight)
    take_steps(optimizer, weight, range(5), 1e-3)
    assert sum(t.nbytes for t in optimizer_tensors(optimizer)) >= 5000 * (2 + (dtype == torch.bfloat16))
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    twin = copy.deepcopy(weight)
    resumed = compensated(twin)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", "cpu", weights_only=True))
    take_steps(optimizer, weight, range(5, 40), 1e-3)
    take_steps(resumed, twin, range(5, 40), 1e-3)
    assert torch.equal(weight, twin)
    torch.testing.assert_close(optimizer.state_tensors(weight), resumed.state_tensors(twin), atol=0, rtol=0)


@pytest.mark.gpu
def test_on_a_wide_models_own_gradients_every_tensor_moves_as_under_fp32_adamw():
    from sft.training.compensated import CompensatedAdamW

    shape = {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = tiny.model(num_hidden_layers=4, vocab_size=49152, initializer_range=0.02, **shape).cuda().bfloat16()
    live = list(model.parameters())
    start = [parameter.detach().float() for parameter in live]
    exact = [weight.clone() for weight in start]
    ours = CompensatedAdamW([{"params": live}], 1.0, 1e-8, lr=5e-5, weight_decay=0.0)
    reference = torch.optim.AdamW(exact, 5e-5, weight_decay=0)
    for _ in range(30):
        tokens = (torch.rand(4, 128, device="cuda") ** 6 * 49152).long()  # A few are common, and most are rare.
        model(tokens, labels=tokens).loss.backward()
        for master, parameter in zip(exact, live, strict=True):
            master.grad = parameter.grad.float()
        torch.nn.utils.clip_grad_norm_(exact, 1.0)
        reference.step()
        ours.clip_gradients()
        ours.step()
        model.zero_grad()
    errors = {
        name: ((reconstructed(ours, parameter) - master).norm() / (master - first).norm()).item()
        for (name, parameter), master, first in zip(model.named_parameters(), exact, start, strict=True)
    }
    print(errors)
    assert max(error for name, error in errors.items() if "norm" not in name) < 0.05


def reconstructed(optimizer, parameter):
    from flashoptim.optimizers import reconstruct_fp32_param

    return reconstruct_fp32_param(parameter.detach(), optimizer.state[parameter]["error_bits"])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_our_kernel_takes_the_librarys_step_from_the_librarys_state(dtype):
    from flashoptim import FlashAdamW

    from sft.training.compensated import CompensatedAdamW

    torch.manual_seed(0)
    weight = (0.02 * torch.randn(100_003, device="cuda")).to(dtype).requires_grad_()
    options = {"lr": 1e-3, "weight_decay": 0.1}
    library = FlashAdamW([weight], eps=2**15 * 1e-8, master_weight_bits=24 if dtype.itemsize == 2 else None, **options)
    for step in range(4):
        gradient = (1e-4 * torch.randn_like(weight)).to(dtype)  # Too small to be clipped.
        if step == 3:
            twin = copy.deepcopy(weight)
            ours = CompensatedAdamW([{"params": [twin]}], 1.0, 1e-8, **options)
            ours.make_state()
            for name, tensor in CompensatedAdamW.state_tensors(library, weight).items():
                ours.state_tensors(twin)[name].copy_(tensor)
        weight.grad = gradient * 2**15
        library.step()
    twin.grad = gradient
    ours.clip_gradients()
    ours.step()
    exact = [reconstructed(*pair) if dtype.itemsize == 2 else pair[1] for pair in ((ours, twin), (library, weight))]
    torch.testing.assert_close(*exact, atol=1e-7, rtol=1e-4)
    for name, wanted in CompensatedAdamW.state_tensors(library, weight).items():
        assert (ours.state_tensors(twin)[name] == wanted).float().mean() > 0.9, name  # The others round the other way.


@pytest.mark.gpu
def test_state_in_ram_and_weights_that_share_a_launch_step_as_each_would_alone(monkeypatch):
    from sft.training.compensated import CompensatedAdamW

    monkeypatch.setattr("sft.training.offloaded_state._CHUNK_SIZE", 512)
    torch.manual_seed(0)
    sizes = [4096, 5001, 4096, 5001, 70]
    together = [(0.02 * torch.randn(size, device="cuda")).bfloat16().requires_grad_() for size in sizes]
    alone = copy.deepcopy(together)
    shared = CompensatedAdamW([{"params": together}], 1.0, 1e-8, bytes_in_ram=3 * 4096 + 1, lr=1e-5, weight_decay=0.0)
    own = list(map(compensated, alone))
    for _ in range(20):
        for weight, twin in zip(together, alone, strict=True):
            weight.grad = twin.grad = 1e-4 * torch.randn_like(weight)  # Too small to be clipped.
        for optimizer in (shared, *own):
            optimizer.clip_gradients()
            optimizer.step()
    states = shared.state_dict()["state"]
    assert [state["error_bits"].is_cpu for state in states.values()] == [True, True, False, False, False]
    torch.testing.assert_close(together, alone, atol=0, rtol=0)
    for state, optimizer, twin in zip(states.values(), own, alone, strict=True):
        torch.testing.assert_close(state, optimizer.state_tensors(twin), atol=0, rtol=0, check_device=False)
