import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sft.doctor.services import check_image_driver, check_token, check_vllm_kernels
from sft.engine.launch.docker.launcher import DockerLauncher
from sft.engine.launch.driver import parse_cuda
from sft.engine.launch.process import ProcessLauncher


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status = {"Bearer hf_good": 200, "Bearer hf_unlucky": 503}.get(self.headers["Authorization"], 401)
        self.send_response(status if self.path == "/api/whoami-v2" else 404)
        self.end_headers()
        self.wfile.write(b'{"name": "someone"}')

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("token", "level", "expected"),
    [
        ("hf_good", "ok", "as someone"),
        ("hf_revoked", "failure", "refuses the token"),
        ("hf_“pasted”", "failure", "characters"),
        ("hf_unlucky", "warning", "could not be asked"),
    ],
)
def test_the_token_is_checked_and_never_shown(hub, monkeypatch, token, level, expected):
    monkeypatch.setenv("HF_TOKEN", token)
    result = check_token()
    assert result.level == level and expected in result.text
    assert token not in result.text


@pytest.mark.parametrize(
    ("driver", "image", "level"),
    [((12, 6), "13.0.1", "failure"), ((12, 6), "12.9.1", "warning"), ((13, 0), "12.9.1", "ok")],
)
def test_the_driver_is_compared_with_the_images_cuda(driver, image, level):
    assert check_image_driver(driver, "example/vllm", parse_cuda(image)).level == level


def test_a_card_that_vllm_has_no_kernels_for_fails_only_where_the_build_is_known(fake_docker, mock_vllm, monkeypatch):
    def levels(capability):
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
        return [[result.level for result in check_vllm_kernels(launcher)] for launcher in launchers]

    monkeypatch.setattr("sft.engine.launch.docker.launcher.driver_cuda", lambda: (12, 6))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "Tesla V100")
    launchers = [DockerLauncher(None), DockerLauncher("example/own:1"), ProcessLauncher(), None]
    assert levels((7, 5)) == [[], [], [], []]
    assert levels((7, 0)) == [["failure"], ["warning"], ["warning"], []]
    assert "--engine transformers" in next(check_vllm_kernels(launchers[0])).text
