import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import probekit as pk

SUFFIXES = [".json", ".toml", ".npz"]
WEATHER = {
    "transition": [[0.9, 0.1], [0.3, 0.7]],
    "emission": [[0.8, 0.2], [0.1, 0.9]],
    "initial": [1, 0],
    "symbols": ["sun", "rain"],
}


def learned():
    process = pk.HMM.from_matrices(**WEATHER, name='a "b"\n<ü> \\', states=["=1", "\n"])
    floored = pk.GeneralisedProcess([[[-0.3]], [[0.7]]], [3], ones=[0.7], floor=1e-6)
    process.estimated = floored.estimated = process.shift_invariant = True
    process.restarts = (pk.even(), floored)
    return process


def nested():
    parts = [pk.product([pk.HMM.from_matrices(**WEATHER), pk.bloch_walk()]), pk.z1r()]
    return pk.mixture(parts, [1 / 3, 2 / 3], switch_rate=0.01)


PROCESSES = {
    "edges": lambda: pk.random_hmm(5, 3),
    "matrices": lambda: pk.belief_net_process(6, n_states=4),
    "generalised": lambda: pk.GeneralisedProcess(pk.bloch_walk().transitions),
    "group": lambda: pk.group("S3", generators=[3, 1]),
    "nested": nested,
    "learned": learned,
}


def assert_same(found, expected):
    if isinstance(expected, pk.Process):
        assert type(found) is type(expected)
        for name in vars(found).keys() | vars(expected).keys():
            assert_same(getattr(found, name), getattr(expected, name))
    elif isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert_array_equal(found, expected)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kind", PROCESSES)
def test_a_saved_process_comes_back_to_the_last_bit(tmp_path, kind, suffix):
    process = PROCESSES[kind]()
    assert_same(pk.load_process(process.save(tmp_path / f"process{suffix}")), process)


def test_hand_written_files_need_only_their_matrices(tmp_path):
    (tmp_path / "weather.json").write_text(json.dumps(WEATHER), encoding="utf-16")
    lines = [f"{key} = {json.dumps(value)}\r\n" for key, value in WEATHER.items()]
    (tmp_path / "weather.toml").write_bytes("".join(lines).encode("utf-8-sig"))
    np.savez(tmp_path / "weather.npz", **WEATHER)
    for suffix in SUFFIXES:
        expected = pk.HMM.from_matrices(**WEATHER, name="weather")
        assert_same(pk.load_process(tmp_path / f"weather{suffix}"), expected)


def test_a_task_file_gives_its_process(tmp_path):
    (tmp_path / "task.toml").write_text('[process]\nkind = "mess3"\nx = 0.2\n[train]\nsteps = 1')
    assert_same(pk.load_process(tmp_path / "task.toml"), pk.mess3(0.2))


def test_rounded_rows_are_renormalised_with_a_notice(tmp_path):
    (tmp_path / "p.toml").write_text("transition = [[1]]\nemission = [[0.333, 0.333, 0.333]]")
    with pytest.warns(pk.ProbekitWarning, match="0.999"):
        assert_allclose(pk.load_process(tmp_path / "p.toml").first_token, 1 / 3)


def test_editing_the_start_of_a_saved_file_takes_full_effect(tmp_path):
    path = pk.z1r().save(tmp_path / "p.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"initial": [1, 0, 0]}))
    assert not pk.load_process(path).shift_invariant


def test_nothing_is_overwritten_unless_asked(tmp_path):
    path = pk.z1r().save(tmp_path / "p.json")
    with pytest.raises(pk.ProbekitError, match="already exists"):
        pk.even().save(path)
    assert pk.load_process(path).name == "Z1R"
    assert pk.load_process(pk.rrxor().save(path, overwrite=True)).name == "RRXOR"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.json", '{"format": 2, "kind": "mess3"}', "Upgrade"),
        ("p.json", "[[1]]", "named entries"),
        ("p.json", '{"kind": "mess3", "x": 0.1, "x": 0.2}', "given twice"),
        ("p.json", '{"kind":\n"mess3"', "line 2"),
        ("p.json", "[" * 100_000, "recursion depth"),
        ("p.toml", "kind = mess3", "not valid TOML"),
        ("p.toml", "transition = [[0.9, 0.3], [0.1, 0.7]]\nemission = [[1], [1]]", "columns"),
        ("p.toml", 'kind = "random_hmm"\nn_states = 1000000000\nn_symbols = 2', "past the limit"),
        ("p.npz", "version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("p.npz", "PK", "not a whole .npz"),
        ("p.yaml", "kind: mess3", "must end in"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(pk.ProbekitError, match=f"{name}.*{message}"):
        pk.load_process(tmp_path / name)


def assert_works_or_is_refused(path):
    with suppress(pk.ProbekitError):
        assert np.isfinite(pk.load_process(path).sample(2, 4).beliefs).all()


@pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kind", ["group", "nested", "learned"])
def test_damaged_copies_load_or_are_refused(tmp_path, damaged_copies, kind, suffix):
    path = PROCESSES[kind]().save(tmp_path / f"p{suffix}")
    for copy in damaged_copies(path.read_bytes(), 100):
        path.write_bytes(copy)
        assert_works_or_is_refused(path)


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1. ", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a1. ", max_size=3), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("kind", ["generalised", "group", "nested", "learned"])
@given(value=anything)
def test_any_value_under_any_key_loads_or_is_refused(tmp_path, kind, value):
    path = PROCESSES[kind]().save(tmp_path / "p.json", overwrite=True)
    document = json.loads(path.read_text())
    for key in document:
        path.write_text(json.dumps(document | {key: value}))
        assert_works_or_is_refused(path)
