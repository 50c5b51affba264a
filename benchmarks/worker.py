"""What each side of adapters.py does around its training. It imports neither sft nor TRL."""

import json
import sys
from pathlib import Path

import torch


def run_job(train):
    file = Path(sys.argv[1])
    result = train(json.loads(file.read_text()))
    peak = torch.cuda.max_memory_reserved() + result.pop("bytes_outside_torch", 0)
    file.write_text(json.dumps({"result": result | {"peak_gib": round(peak / 2**30, 1)}}))
