import json
import time

import httpx2
import openai

from sft.engine.completions import complete
from sft.engine.interface import Questions


def test_a_request_that_waits_while_another_progresses_is_no_stall():
    """The whole takes three times the stall timeout, and one request is silent for all of it."""
    finished = []

    def chunks(limit):
        while limit == 1 and not finished:
            time.sleep(0.01)
        for count in range(1, limit + 1):
            time.sleep(0.1)
            choice = {"index": 0, "token_ids": [7], "finish_reason": "length" if count == limit else None}
            yield f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
        finished.append(limit)

    transport = httpx2.MockTransport(
        lambda r: httpx2.Response(200, content=chunks(json.loads(r.content)["max_tokens"]))
    )
    client = openai.OpenAI(base_url="http://vllm/v1", api_key="unused", http_client=httpx2.Client(transport=transport))
    answers = complete(client, Questions([[1], [2]], [1, 60], [0]), stall_timeout=2)
    assert [len(answer.tokens) for answer in answers] == [1, 60]
