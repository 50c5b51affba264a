import pytest
import torch

from sft.training.parking import Lot, model_tensors, optimizer_tensors
from tests.support import tiny


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def test_ties_views_and_values_survive(device):
    model = tiny.model().to(device)
    model.register_buffer("window", model.model.norm.weight.data[3:9])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    lot = Lot(device)
    for _ in range(2):
        lot.copy_out(model_tensors(model))
        lot.vacate()
        held = sum(tensor.untyped_storage().nbytes() for tensor in model_tensors(model))
        lot.bring_back()
        assert held == 0
        assert tiny.same_weights(before, model.state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.window.fill_(5)
    assert model.model.norm.weight[3] == 5


def test_an_8_bit_optimizer_steps_on_as_if_it_had_stayed(device):
    from bitsandbytes.optim import AdamW8bit

    def train(parked):
        model = tiny.model().to(device)
        optimizer, lot = AdamW8bit(model.parameters(), lr=1e-2), Lot(device)
        for _ in range(3):
            sum(parameter.square().sum() for parameter in model.parameters()).backward()
            optimizer.step()
            lot.copy_out(optimizer_tensors(optimizer) if parked else [])
            lot.vacate()
            held = sum(t.untyped_storage().nbytes() for t in optimizer_tensors(optimizer))
            lot.bring_back()
            assert (held == 0) == parked
        return model.state_dict()

    assert tiny.same_weights(train(parked=True), train(parked=False))


@pytest.mark.gpu
def test_the_memory_goes_back_to_the_driver():
    tensor, lot = torch.ones(300 << 20, dtype=torch.uint8, device="cuda"), Lot(torch.device("cuda:0"))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    lot.copy_out([tensor])
    lot.vacate()
    freed = before - torch.cuda.memory_reserved()
    lot.bring_back()
    assert freed >= 300 << 20
    assert lot._host.is_pinned()
    assert lot._host.nbytes == 300 << 20
