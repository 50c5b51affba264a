from functools import cache

import pytest

from tests.support import tiny_vision


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The folder of a family's tiny model."""
    return cache(lambda family="idefics3": tiny_vision.save(tmp_path_factory.mktemp(family), family))
