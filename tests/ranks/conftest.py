import pytest

from tests.support import tiny
from tests.support.ranks import Runs


@pytest.fixture(scope="session")
def steady_model(tmp_path_factory):
    """Without dropout, which differs between ranks."""
    folder = tmp_path_factory.mktemp("models") / "steady"
    tiny.model(attention_dropout=0.0).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def runs(steady_model, tmp_path):
    runs = Runs(steady_model, tmp_path)
    yield runs
    runs.end_all()
