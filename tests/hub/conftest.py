import pytest
from huggingface_hub import constants

from tests.support import hub_server


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """The only Hub that this process and its children know."""
    with hub_server.serving() as server:
        home = tmp_path_factory.getbasetemp() / "hub-home"
        variables = {
            "HF_ENDPOINT": server.url,
            "HF_TOKEN": hub_server.WRITE,
            "HF_HOME": home,
            "HF_HUB_CACHE": home / "hub",
            "HF_XET_CACHE": home / "xet",
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_XET": 0,
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "no_proxy": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        # The client has read these when it was imported.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server


@pytest.fixture(params=["xet", "lfs"])
def transfer(request, hub, monkeypatch):
    """The mock's action that receives the weights."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", request.param == "lfs")
    return {"xet": "xorb", "lfs": "lfs_put"}[request.param]
