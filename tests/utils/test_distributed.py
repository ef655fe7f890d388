"""Test reading a process's rank from its launcher's environment variables."""

import pytest

from splatwear.utils.distributed import ProcessRank, get_process_rank


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "3", "WORLD_SIZE": "8", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}, ProcessRank(3, 8)),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, ProcessRank(1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, ProcessRank(0, 1)),
    ],
    ids=["torchrun-inside-srun", "srun", "sbatch-without-srun"],
)
def test_get_process_rank_reads_launcher_variables(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    assert get_process_rank() == expected
