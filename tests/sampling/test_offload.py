import pytest
import torch

from sft.sampling.offload import Offloader, model_tensors, optimizer_tensors
from tests.support import tiny


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def test_ties_views_and_values_survive(device):
    model = tiny.model().to(device)
    model.register_buffer("window", model.model.norm.weight.data[3:9])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    offloader = Offloader(device)
    for _ in range(2):
        for mode in ("park_optimizer", "park_all"):
            offloader.offload(mode, model, None)
            offloader.free_gpu()
        held = sum(tensor.untyped_storage().nbytes() for tensor in model_tensors(model))
        offloader.reload()
        assert held == 0
        assert tiny.same_weights(before, model.state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.window.fill_(5)
    assert model.model.norm.weight[3] == 5


def test_an_8_bit_optimizer_steps_on_as_if_it_had_stayed(device):
    from bitsandbytes.optim import AdamW8bit

    def train(offloaded):
        model = tiny.model().to(device)
        optimizer, offloader = AdamW8bit(model.parameters(), lr=1e-2), Offloader(device)
        for _ in range(3):
            sum(parameter.square().sum() for parameter in model.parameters()).backward()
            optimizer.step()
            offloader.offload("park_optimizer" if offloaded else "park_nothing", model, optimizer)
            offloader.free_gpu()
            held = sum(t.untyped_storage().nbytes() for t in optimizer_tensors(optimizer))
            offloader.reload()
            offloader.wait()
            assert (held == 0) == offloaded
        return model.state_dict()

    assert tiny.same_weights(train(offloaded=True), train(offloaded=False))


@pytest.mark.gpu
def test_the_memory_goes_back_to_the_driver():
    model, offloader = (
        torch.nn.Linear(75 << 10, 1 << 10, bias=False, device="cuda"),
        Offloader(torch.device("cuda:0")),
    )
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    offloader.offload("park_all", model, None)
    offloader.free_gpu()
    freed = before - torch.cuda.memory_reserved()
    offloader.reload()
    assert freed >= 300 << 20
    assert offloader._weights._host.is_pinned()
    assert offloader._weights._host.nbytes == 300 << 20
