"""What autograd saves in a forward pass on real tensors."""

from contextlib import contextmanager
from itertools import chain

import torch


@contextmanager
def saved_bytes(model):
    """Yields a dict of each saved storage's size. The model's own tensors are left out."""
    own = {tensor.untyped_storage() for tensor in chain(model.parameters(), model.buffers())}
    sizes = {}

    def count(tensor):
        if (storage := tensor.untyped_storage()) not in own:
            sizes[storage] = storage.nbytes()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: None):
        yield sizes
