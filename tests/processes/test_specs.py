import tomllib
from pathlib import Path

import pytest
import tomli_w
from numpy.testing import assert_array_equal

import probekit as pk
from probekit.process_files.specs import build_process, resolved_spec

FLIP = [[0.1, 0.9], [0.6, 0.4]]
CASES = [
    ("mess3", pk.mess3()),
    ("Mess3: x=.15, alpha=0.6", pk.mess3(0.15, 0.6)),
    ({"kind": "mess3", "x": 0.15}, pk.mess3(0.15)),
    ("z1r", pk.z1r()),
    ("RRXOR", pk.rrxor()),
    ("even:p=0.3", pk.even(0.3)),
    ("golden-mean", pk.golden_mean()),
    ("simple_nonunifilar", pk.simple_nonunifilar()),
    ("bloch-walk:b=3", pk.bloch_walk(b=3)),
    ("random_hmm:n_states=4,n_symbols=3,seed=2", pk.random_hmm(4, 3, seed=2)),
    ("belief_net_process:n_symbols=4,n_states=3", pk.belief_net_process(4, n_states=3)),
    ("S3", pk.group("S3")),
    ("C2xC4", pk.group("C2xC4")),
    ("C6:generators=[2,3]", pk.group("C6", generators=[2, 3])),
    ({"kind": "group", "name": "S3"}, pk.group("S3")),
    ({"kind": "group", "table": [[0, 1], [1, 0]]}, pk.group([[0, 1], [1, 0]])),
    ({"kind": "hmm", "transitions": [FLIP]}, pk.HMM([FLIP])),
    ({"kind": "hmm", "transition": FLIP, "emission": FLIP}, pk.HMM.from_matrices(FLIP, FLIP)),
    (
        {
            "kind": "mixture",
            "components": [{"kind": "mess3"}, {"kind": "product", "factors": ["z1r", "even"]}],
            "weights": [0.2, 0.8],
            "switch_rate": 0.1,
        },
        pk.mixture([pk.mess3(), pk.product([pk.z1r(), pk.even()])], [0.2, 0.8], switch_rate=0.1),
    ),
]


@pytest.mark.parametrize(("spec", "expected"), CASES, ids=[process.name for _, process in CASES])
def test_a_spec_and_its_resolved_toml_build_the_process(spec, expected):
    resolved = tomllib.loads(tomli_w.dumps(resolved_spec(spec)))
    assert resolved_spec(resolved) == resolved
    for process in (build_process(spec), build_process(resolved)):
        assert process.name == expected.name
        assert_array_equal(process.sample(3, 9).beliefs, expected.sample(3, 9).beliefs)


def test_defaults_are_filled_in():
    assert resolved_spec("mess3:x=0.1") == {"kind": "mess3", "x": 0.1, "alpha": 0.85}


def test_paths_are_relative_to_the_file_that_names_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pk.z1r().save("tasks/parts/z.json")
    Path("tasks/parts/both.toml").write_text('factors = ["z.json", "even"]')
    for spec in ({"kind": "file", "path": "parts/both.toml"}, "parts/both.toml"):
        resolved = resolved_spec(spec, base=Path("tasks"))
        assert resolved == {"kind": "file", "path": str(Path.cwd() / "tasks/parts/both.toml")}
        assert build_process(spec, base=Path("tasks")).factors[0].name == "Z1R"


def test_a_file_that_names_itself_is_refused(tmp_path):
    (tmp_path / "loop.json").write_text('{"components": ["loop.json", "loop.json"]}')
    with pytest.raises(pk.ProbekitError, match="name itself"):
        build_process("loop.json", base=tmp_path)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mes3", "Did you mean 'mess3'"),
        ("mess3:alfa=0.6", "Did you mean 'alpha'"),
        ("mess3:0.15", "as in mess3:x=0.15"),
        ("mess3:x=0.1,x=0.2", "each option once"),
        ("mess3:x=high", "x must be"),
        ("Q8", "Unknown group"),
        ("missing.json", "Could not read"),
        ("random_hmm", "needs n_states and n_symbols"),
        ({"x": 0.1}, "no kind"),
        ({"kind": "group"}, "needs a name"),
        ({"kind": "hmm"}, "or transition and emission"),
        ({"transition": FLIP}, "needs emission"),
        ({"transitions": FLIP, "emission": FLIP}, "Give either"),
        ({"transition": FLIP, "emissions": FLIP}, "Did you mean 'emission'"),
        ({"kind": "mixture", "components": "mess3"}, "components must be a list"),
        ({"kind": "product", "factors": [3]}, "table with a kind"),
        ({"kind": "file", "path": 3}, "path must be a string"),
    ],
)
def test_bad_specs_are_refused(spec, message):
    with pytest.raises(pk.ProbekitError, match=message):
        build_process(spec)


@pytest.mark.parametrize("path", [r"C:\runs\seed=0\process.npz", "runs/a:b/seed=0/process.npz"])
def test_a_path_into_a_sweep_is_no_name_with_options(path):
    assert resolved_spec(path)["path"].endswith("process.npz")
