"""Every kind of result comes back from its folder as it was saved."""

import dataclasses
import json
import shutil
import warnings
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import imread
from scipy.special import log_softmax
from sklearn.base import BaseEstimator

import probekit as pk
from probekit.reporting import report, storage
from probekit.reporting.folder import output_folder
from probekit.reporting.kinds import KINDS
from probekit.reporting.loading import RecordedResult
from probekit.reporting.storage import STORED_FILE

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
EARLIER = Path(__file__).parents[1] / "data" / "written-by-71aae1b"
FIRST_STORED = EARLIER.with_name("stored-results-format-1")  # never regenerated
RUN, MESS3, C2 = EARLIER / "run", pk.mess3(), pk.group("C2")
QUIET = {"progress": False}
SMALL = {"untrained_draws": 2, **QUIET}
TOKENS = MESS3.sample(60, 5).tokens


@cache
def model():
    return pk.load(RUN)


def gru():
    return pk.recurrent(MESS3, "gru", d_model=4, d_state=4)


def switch():
    mixture = pk.mixture([MESS3, pk.mess3(0.4, 0.4)], switch_rate=0.1)
    return pk.probe_switch(model(), mixture, trials=20, **SMALL)


def sweep():
    """Its cells are not run: each gives the record of one stored run."""
    from probekit.runs.sweeps.grid import read_plan
    from probekit.runs.sweeps.summary import conclude

    plan = read_plan("mess3", {"seed": [0, 1], "train.steps": [5, 20]}, None)
    record = json.loads((RUN / "results.json").read_text())
    return conclude(plan, Path("sweep"), {cell.name: record for cell in plan.cells}, {})


def log_probs(seed):
    return log_softmax(np.random.default_rng(seed).normal(size=(30, 3)), axis=1)


MAKERS = {
    "train": lambda: pk.train(gru(), MESS3, 3, length=4, checkpoints=2, **QUIET),
    "probe": lambda: pk.probe(model(), MESS3, **SMALL),
    "probe_classes": lambda: pk.probe(model(), data=TOKENS, labels=TOKENS == 0, **SMALL),
    "transfer": lambda: made("probe").transfer(model(), pk.mess3(0.15, 0.6), **SMALL),
    "probe_targets": lambda: pk.probe(model(), MESS3, target=["beliefs", "next_token"], **SMALL),
    "probe_checkpoints": lambda: pk.probe_checkpoints([gru(), gru()], MESS3, length=5, **SMALL),
    "intervene": lambda: pk.intervene(model(), MESS3, trials=20, horizon=1, **SMALL),
    "steer": lambda: pk.intervene(model(), MESS3, to=[1, 0, 0], metric=0, trials=20, **SMALL),
    "switch": switch,
    "localise": lambda: pk.localise(model(), MESS3, **SMALL),
    "spectrum": lambda: pk.spectrum(model(), MESS3, **SMALL),
    "extract": lambda: pk.extract(model(), MESS3, **QUIET),
    "extract_checkpoints": lambda: pk.extract_checkpoints([model(), model()], **QUIET),
    "track": lambda: pk.track(
        pk.exact_tracker(C2), C2, length=8, n_sequences=20, rollouts=60, rollout_length=8, **QUIET
    ),
    "compare": lambda: made("compare_several").pairs["0", "1"],
    "compare_several": lambda: pk.compare([model(), gru()], MESS3, measures="cka", **SMALL),
    "identifiability": lambda: pk.similarity.identifiability(log_probs(0), log_probs(1)),
    "state_cost": lambda: pk.similarity.state_cost(model(), MESS3, n_sequences=64, **SMALL),
    "filters": lambda: pk.similarity.compare_filters(pk.similarity.SwitchingHMM(), n_paths=64),
    "gap_without_cost": lambda: pk.similarity.gap_without_cost(
        n_states=(2,), log_odds=(32, 64), n_paths=64, **QUIET
    ),
    "kl_not_similarity": lambda: pk.similarity.kl_not_similarity(rhos=(3, 6)),
    "fit_hmm": lambda: pk.fit_hmm(TOKENS, 2, method="baum_welch", restarts=2, steps=3, **QUIET),
    "known_hmm": lambda: made("fit_hmm").against(MESS3),
    "sweep": sweep,
}


@cache
def made(kind):
    return MAKERS[kind]()


@pytest.fixture
def save(tmp_path):
    """Saves results without their figures, which reopening does not read and are slow to write."""

    def save(*results, name="saved"):
        with (
            mock.patch.object(report, "_save_figures", return_value=[]),
            output_folder(tmp_path / name, False) as folder,
        ):
            return folder.save(results).parent

    return save


def assert_same(ours, theirs):
    if isinstance(ours, pd.DataFrame):
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)
    elif isinstance(ours, pd.Series):
        pd.testing.assert_series_equal(ours, theirs, check_exact=True)
    elif isinstance(ours, pk.Process):
        assert_same(ours._document(), theirs._document())
    elif dataclasses.is_dataclass(ours):
        assert type(ours) is type(theirs)
        for field in dataclasses.fields(ours):
            if field.metadata != storage.NOT_STORED:
                assert_same(getattr(ours, field.name), getattr(theirs, field.name))
    elif isinstance(ours, BaseEstimator):
        assert_same(vars(ours), vars(theirs))
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        assert type(ours) is type(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    else:
        assert repr(ours) == repr(theirs)


def pixels(figure, dpi=30):
    figure.set_dpi(dpi)
    figure.set_layout_engine(None)  # laying out is slow, and depends on nothing but the content
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())


@pytest.mark.parametrize("kind", MAKERS)
def test_a_result_comes_back_with_the_same_text_tables_and_figures(kind, save):
    result = made(kind)
    assert type(result) is resolve_name(KINDS[kind])
    with warnings.catch_warnings():
        warnings.simplefilter("error", pk.ProbekitWarning)  # it names what cannot be stored
        again = pk.load_result(save(result))
    assert_same(result, again)
    assert (repr(again), again._repr_html_()) == (repr(result), result._repr_html_())
    assert list(again.plots()) == list(result.plots())
    # The rest follow from the fields, which are the same, and drawing is slow.
    for name in {*list(result.plots())[:1], *list(result.plots())[-1:]}:
        assert np.array_equal(pixels(again.plot(name)), pixels(result.plot(name))), name


def test_every_kind_of_result_is_among_those():
    def descendants(cls):
        return {c for child in cls.__subclasses__() for c in (child, *descendants(child))}

    for package in (pk, pk.similarity):
        for name in package.__all__:
            getattr(package, name)
    covered = {resolve_name(KINDS[kind]) for kind in MAKERS} | {RecordedResult}
    ours = {cls for cls in descendants(pk.Result) if cls.__module__.startswith("probekit.")}
    assert ours == covered
    assert all(isinstance(resolve_name(place), type) for place in KINDS.values())


def test_what_was_fitted_still_works(save):
    for kind in ("probe", "probe_classes"):
        result = made(kind)
        x = model().activations(TOKENS)[result.site][:, -1].numpy()
        again = pk.load_result(save(result, name=kind))
        assert np.array_equal(again.readout().predict(x), result.readout().predict(x))
    fit = pk.load_result(save(made("fit_hmm")))
    assert fit.against(MESS3).excess_loss == made("known_hmm").excess_loss


def test_a_folder_gives_its_leading_result_or_the_one_named(save):
    folder = save(made("filters"), made("train"))
    assert pk.load_result(folder / "report.html").key == "filters"
    assert pk.load_result(str(folder), "train").kl == made("train").kl
    with pytest.raises(pk.ProbekitError, match="Choose from: filters, train"):
        pk.load_result(folder, "probe")
    with pytest.raises(pk.ProbekitError, match=r"There is no .*results\.json"):
        pk.load_result(folder.parent)


def test_saving_again_gives_the_same_bytes(save):
    first = save(made("fit_hmm"))
    second = save(pk.load_result(first), name="again")
    for name in ("results.json", STORED_FILE):
        assert (first / name).read_bytes() == (second / name).read_bytes()


def test_awkward_values_come_back(save):
    table = pd.DataFrame(
        {
            "text": pd.array(["=a/b", None], "string"), "flag": pd.array([True, None], "boolean"),
            "count": pd.array([None, 2**60], "Int64"), "any": [(1, 2), None],
            "number": np.array([np.inf, np.nan], np.float32),
        },
        pd.MultiIndex.from_tuples([("b", 1), ("a", 0.5)], names=["site", None]),
    )  # fmt: skip
    settings = {"tuple": [np.float32(0.1), {(1, "a"): ()}], "names": np.array(["é", 1], object)}
    result = dataclasses.replace(made("filters"), table=table, settings=settings)
    path = save(made("filters")) / STORED_FILE
    path.write_bytes(storage.stored_bytes({"filters": result}))
    assert_same(result, pk.load_result(path))


def rewrite(folder, old, new):
    with np.load(folder / STORED_FILE) as file:
        members = dict(file)
    text = members["section.train"].tobytes()
    assert old in text
    members["section.train"] = np.frombuffer(text.replace(old, new), np.uint8)
    np.savez(folder / STORED_FILE, **members)


def test_a_file_from_before_a_field_was_added_gives_its_default(save):
    folder = save(dataclasses.replace(made("train"), finished_curriculum=True))
    rewrite(folder, b',["finished_curriculum",true]', b"")
    assert pk.load_result(folder).finished_curriculum is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"object":["train"', b'"object":["pathlib:Path"', "'pathlib:Path'.*Upgrade"),
        (b'"finished_curriculum"', b'"newer"', "field 'newer'.*Upgrade"),
        (b'["summary",', b'["table",', "is damaged"),
        (b'["summary","', b'["summary","Other. ', "not saved together"),
    ],
)
def test_a_file_that_this_release_did_not_write_is_refused(save, old, new, message):
    rewrite(folder := save(made("train")), old, new)
    with pytest.raises(pk.ProbekitError, match=message):
        pk.load_result(folder)


def test_damaged_files_pickles_and_later_formats_are_refused(save):
    path = save(made("train")) / STORED_FILE
    whole = path.read_bytes()
    for content in (b"", whole[: len(whole) // 2], whole[:400] + b"\0" * 9 + whole[409:]):
        path.write_bytes(content)
        with pytest.raises(pk.ProbekitError, match="is damaged"):
            pk.load_result(path)
    np.savez(path, format=np.array(1, object))
    with pytest.raises(pk.ProbekitError, match="is damaged"):
        pk.load_result(path)
    np.savez(path, format=2)
    with pytest.raises(pk.ProbekitError, match=r"format 2.*Upgrade"):
        pk.load_result(path)


def test_a_result_about_a_process_of_your_own_class_comes_back_whole(save):
    class Mine(pk.Process):
        symbols, initial = MESS3.symbols, MESS3.initial
        next_token_from, next_belief_from = MESS3.next_token_from, MESS3.next_belief_from

    for result in (pk.probe(model(), Mine(), **SMALL), made("fit_hmm").against(Mine())):
        assert_same(pk.load_result(save(result, name=result.key)), result)


def test_a_result_of_your_own_class_is_saved_and_gives_its_report(save):
    class Mine(pk.Result):
        key, title = "mine", "Mine"
        plots = staticmethod(dict)

        def record(self):
            return {"answer": 42}

    folder = save(Mine(summary="Found.", table=pd.DataFrame({"a": [1]}), settings={}))
    assert pk.load_result(folder).answer == 42


@pytest.mark.parametrize("folder", sorted((EARLIER / "saved").iterdir()), ids=lambda f: f.name)
def test_an_earlier_release_gives_all_that_it_holds(folder):
    (section,) = list(json.loads((folder / "results.json").read_text()).values())[1:-1]
    with pytest.warns(pk.ProbekitWarning, match="lacks .* fitted readouts"):
        result = pk.load_result(folder)
    assert result.summary == section["summary"] and "<table" in result._repr_html_()
    assert len(result.checks) == section["summary"].count("\n  ") and len(result.table)
    assert result.record() == section and repr(result)
    for name, value in section.items():
        found = getattr(result, name)
        assert isinstance(value, dict | list) or found == value


def test_an_earlier_run_gives_its_tables_as_they_were_indexed():
    site, stored = "blocks.0.hook_resid_post", json.loads((RUN / "results.json").read_text())
    result = pk.load_result(RUN)
    assert result.table.loc[site, "r2"] == stored["probe"]["sites"][site]["r2"]
    assert result.kl_by_position[4] == stored["probe"]["kl_by_position"]["4"]
    assert (result.verdict, list(result.plots())) == (stored["probe"]["verdict"], ["sites"])
    assert pk.load_result(RUN, "train").table.loc[100, "kl"] == stored["train"]["kl"]
    edits = pk.load_result(EARLIER / "saved" / "intervene")
    assert list(edits.table.index) == [(site, "beliefs")] and (site, "beliefs", 1) in edits.by_lag.T
    assert pk.load_result(EARLIER.with_name("run-format-1")).table.loc[site, "r2"] > 0.9
    with pytest.raises(pk.ProbekitError, match=r"no 'readout'.*Run the analysis again"):
        result.readout()


def test_an_earlier_result_gives_its_figures_and_its_process(tmp_path):
    folder = shutil.copytree(EARLIER / "saved" / "fit_hmm", tmp_path / "fit")
    result = pk.load_result(folder)
    assert list(result.plots()) == ["loss", "transition", "emission", "states"]
    assert result.plots()["loss"].caption.startswith("Loss while fitting")
    shown = result.plot().axes[0].images[0].get_array()
    assert np.array_equal(shown, imread(folder / "figures" / "fit_hmm-loss.png"))
    assert result.process.n_states == result.n_states == 2


@pytest.mark.parametrize("kind", json.loads((FIRST_STORED / "expected.json").read_text("utf-8")))
def test_the_first_format_of_whole_results_opens(kind):
    expected = json.loads((FIRST_STORED / "expected.json").read_text("utf-8"))[kind]
    result = storage.read_stored(FIRST_STORED / STORED_FILE, kind)
    assert type(result) is resolve_name(KINDS[kind])
    assert (result.summary, list(result.table.shape)) == (expected["summary"], expected["shape"])
    assert set(expected["plots"]) <= set(result.plots())
    assert result.plot().axes
