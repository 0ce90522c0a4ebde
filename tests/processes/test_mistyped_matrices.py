import numpy as np
import pytest

import probekit as pk

EMISSION = "\nemission = [[1, 0], [0, 1]]"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.xlsx", "PK", "spreadsheet"),
        ("p.csv", "0.5,0.5\n0.5,0.5", "spreadsheet"),
        ("p.toml", 'transition = [["1/3", "2/3"], [0.5, 0.5]]' + EMISSION, "text '1/3'"),
        ("p.toml", 'transition = [["0.5", "0,5"], [0.5, 0.5]]' + EMISSION, "text '0,5'"),
        ("p.toml", "transition = [[1/3, 2/3], [0.5, 0.5]]" + EMISSION, "fraction as a decimal"),
        ("p.json", '{"transition": [[1/3, 2/3], [0.5, 0.5]]}', "line 1.*fraction"),
    ],
)
def test_a_process_file_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(pk.ProbekitError, match=message):
        pk.load_process(tmp_path / name)


@pytest.mark.parametrize(
    ("n_symbols", "axis", "message"),
    [
        (2, 2, r"\[from, to, symbol\].*transitions, 2, 0"),
        (2, 1, r"\[from, symbol, to\].*transitions, 1, 0"),
        (3, 2, "first axis seems to be the state left"),
        (3, 1, "first axis seems to be the state left"),
    ],
)
def test_axes_in_another_order_are_named(n_symbols, axis, message):
    transitions = np.random.default_rng(0).random((n_symbols, 3, 3))
    transitions /= transitions.sum(axis=(0, 2), keepdims=True)
    with pytest.raises(pk.ProbekitError, match=message):
        pk.HMM(np.moveaxis(transitions, 0, axis))
