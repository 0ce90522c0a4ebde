import pytest

import probekit as pk
from probekit.runs.run import run_task
from probekit.runs.task import read_task

TASK = """
[process]
kind = "mixture"
switch_rate = 0.1
components = [{ kind = "mess3" }, { kind = "mess3", x = 0.5 }]

[model]
kind = "gru"
d_model = 4
d_state = 4

[train]
steps = 2
length = 6

[intervene]
trials = 20

[switch]
trials = 20
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "task.toml").write_text(TASK)
    return str(tmp_path / "task.toml")


def test_both_sections_run_at_the_training_length(path, tmp_path):
    record = run_task(read_task(path, {}), tmp_path / "run", progress=False)
    assert list(record["intervene"]["sites"]["blocks.0.state"]) == ["beliefs", "unexplained_belief"]
    assert record["intervene"]["settings"]["length"] == record["switch"]["settings"]["length"] == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [({"intervene.site": "nowhere"}, "Unknown site"), ({"switch.position": 6}, "position is 6")],
)
def test_a_mistake_shows_before_training(path, tmp_path, change, message):
    with pytest.raises(pk.ProbekitError, match=message):
        run_task(read_task(path, change), tmp_path / "run", progress=False)
    assert not list(tmp_path.glob("run/checkpoints/*"))
