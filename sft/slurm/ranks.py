"""`train` on several nodes: torchrun, kept from killing ranks that are saving and from hiding how they ended.

torchrun and srun both end all their processes once one exits with anything but 0. So a run that stopped in good order,
or finished without a score, leaves its status in a file for the batch script, and exits with 0.
"""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

from sft.commands.results import UNSCORED
from sft.errors import Terminated

_STOPPED = 128 + signal.SIGTERM


def run_ranks(words: Sequence[str], ranks: int, node: int, nodes: int) -> int:
    stopping = False

    def pass_on(number: int, frame: FrameType | None) -> None:
        nonlocal stopping
        stopping = True
        if not (children := psutil.Process().children()):
            raise Terminated
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.terminate()

    signal.signal(signal.SIGTERM, pass_on)
    try:
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        options = [
            f"--nnodes={nodes}",
            f"--node-rank={node}",
            f"--nproc-per-node={ranks}",
            "--signals-to-handle=SIGINT",
        ]
        options += [f"--master-addr={os.environ['MASTER_ADDR']}", f"--master-port={os.environ['MASTER_PORT']}"]
        os.environ["PYTHONSAFEPATH"] = "1"
        words = [word.replace("$", "$$") for word in words]  # torchrun reads each as a string.Template.
        try:
            run.run(run.parse_args([*options, "-m", "--", "sft.slurm.node", "rank", *words]))
        except ChildFailedError as error:
            status = error.get_first_failure()[1].exitcode
            return status if status > 0 else 128 - status
        return 0
    except Terminated:
        return _STOPPED
    finally:
        if stopping:
            set_aside(_STOPPED)


def set_aside(status: int) -> int:
    """The status to exit with in its place."""
    if status not in (UNSCORED, _STOPPED):
        return status
    Path(os.environ["SFT_STATUS"]).write_text(str(status))
    return 0
