"""Which trials share an engine. Plans differ only on a GPU, so these are changed by hand."""

from dataclasses import replace

import pytest

from sft.sweep.jobs import group_by_engine
from tests.support import jobs, tiny


@pytest.fixture
def planned(model_dir, tmp_path, mock_vllm):
    dataset = tiny.write_dataset(tmp_path / "colours.json")
    job = jobs.prepare(model=model_dir, dataset=dataset, res_key="res", engine="process", output_dir=tmp_path / "run")

    def with_plan(mode="park_nothing", **size):
        swap = replace(job.plan.swap, mode=mode, engine=replace(job.plan.swap.engine, **size))
        return replace(job, plan=replace(job.plan, swap=swap))

    return with_plan


def test_the_shared_engine_fits_every_plan_and_each_trial_keeps_its_swap(planned):
    roomy = planned(kv_cache_bytes=8, gpu_memory_utilization=0.8, max_num_seqs=16)
    tight = planned("park_optimizer", kv_cache_bytes=2, gpu_memory_utilization=0.2, max_num_seqs=32)
    (group,) = group_by_engine([roomy, tight])
    assert [job.plan.swap.mode for job in group] == ["park_nothing", "park_optimizer"]
    assert {job.plan.swap.engine for job in group} == {replace(tight.plan.swap.engine, max_num_seqs=16)}


@pytest.mark.parametrize("other", [{"fp8": True}, {"enforce_eager": True}, {"max_model_len": 9}, {"mode": "cold"}])
def test_another_kind_of_engine_is_not_shared(planned, other):
    assert list(map(len, group_by_engine([planned(), planned(**other), planned()]))) == [2, 1]
