"""A worker class for a vLLM whose GPU other tests use at the same time."""

from vllm.v1.worker.gpu_worker import Worker


class SharedGpuWorker(Worker):
    def sleep(self, level=1):
        """Once it is asleep, vLLM asserts that the whole GPU has no less free memory than before."""
        try:
            super().sleep(level)
        except AssertionError as error:
            if "Memory usage increased after sleeping" not in str(error):
                raise
