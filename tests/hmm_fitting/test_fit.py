import json
import subprocess
import sys

import numpy as np
import pytest
from hmmlearn.hmm import CategoricalHMM
from threadpoolctl import threadpool_info, threadpool_limits

import probekit as pk
from probekit.hmm_fitting.forward_backward import Tables
from probekit.hmm_fitting.states import likeliest_path
from probekit.plots.figure import png_bytes

QUICK = {"restarts": 1, "split_rounds": 2, "steps": 100}
MESS3 = pk.mess3()


@pytest.fixture(scope="module")
def fit():
    return pk.fit_hmm(MESS3.sample(10_000, 10).tokens, 3)


def kl_from_mess3(learned):
    fresh = MESS3.sample(2000, 12, seed=1)
    ratio = fresh.next_token / learned.next_token(fresh.tokens)
    return (fresh.next_token * np.log(ratio)).sum(axis=-1).mean()


def test_mess3_is_learned_from_its_tokens_alone(fit):
    assert kl_from_mess3(fit.process) < 1e-3
    assert not fit.warnings
    assert fit.process.estimated and len(fit.process.restarts) == 3
    assert all(other.estimated and kl_from_mess3(other) < 1e-3 for other in fit.process.restarts)


def test_the_papers_checkpoint_holds_the_learned_beliefs(fit, shared_data):
    model = pk.load(shared_data / "published/shai2024/mess3/629209600.pt")
    result = pk.probe(model, fit.process, max_rows=10_000)
    assert result.table.loc["concat", "r2"] >= 0.99


def test_the_loss_is_the_processs_own_on_the_held_out_sequences(fit):
    assert (len(fit.training), len(fit.validation)) == (9000, 1000)
    assert fit.loss == pytest.approx(-fit.process.log_prob(fit.validation)[:, 1:].mean(), abs=1e-12)
    assert fit.loss == min(fit.restart_losses) < fit.baselines["bigram"] < fit.baselines["unigram"]


def test_matching_finds_the_states_in_any_order(fit):
    transition, emission = fit.process.matrices
    order = [2, 0, 1]
    shuffled = pk.HMM.from_matrices(
        transition[np.ix_(order, order)], emission[order], fit.process.initial[order]
    )
    match = fit.against(shuffled)
    assert match.table["learned_state"].tolist() == order
    assert match.table[["transition_error", "emission_error"]].to_numpy().max() < 1e-12
    assert match.excess_loss == pytest.approx(0, abs=1e-12)


def test_matching_measures_a_known_gap(fit):
    match = fit.against(pk.mess3(x=0.15, alpha=0.6))
    np.testing.assert_allclose(match.table["transition_error"], 0.2, atol=0.015)
    np.testing.assert_allclose(match.table["emission_error"], 0.25, atol=0.015)
    assert "total variation of 0.2 in transitions" in match.summary
    with pytest.raises(pk.ProbekitError, match=r"symbols=process\.symbols"):
        fit.against(pk.rrxor())


def test_a_known_gap_in_loss_is_many_standard_errors():
    fit = pk.fit_hmm(MESS3.sample(2500, 40), 3, restarts=2, split_rounds=5)
    match = fit.against(pk.mess3(x=0.15, alpha=0.6))
    assert fit.warnings == ()
    assert match.excess_loss < -10 * match.standard_error


def test_matching_says_when_matrices_cannot_agree():
    process = pk.even()
    match = pk.fit_hmm(process.sample(200, 30), 3, **QUICK).against(process)
    assert len(match.warnings) == 2 and len(match.table) == 2


def test_a_fit_saves_its_report_and_its_process(fit, tmp_path):
    fit.save(tmp_path)
    assert json.loads((tmp_path / "results.json").read_text())["fit_hmm"]["loss"] == fit.loss
    loaded = pk.load_process(tmp_path / "process.npz")
    assert loaded.estimated and len(loaded.restarts) == 3
    np.testing.assert_array_equal(loaded.sample(5, 9).beliefs, fit.process.sample(5, 9).beliefs)
    with pytest.raises(pk.ProbekitError, match="already exists"):
        fit.save(tmp_path)


def test_the_number_of_states_is_chosen_by_held_out_loss():
    chosen = pk.fit_hmm(MESS3.sample(400, 100), range(1, 6), restarts=1, split_rounds=5)
    assert chosen.process.n_states == 3
    assert chosen.table["chosen"].tolist() == [False, False, True, False, False]
    assert chosen.plot().axes[0].get_xlabel() == "Number of states"


def test_one_long_text_gives_a_process_that_can_start_anywhere():
    text = "".join("xyz"[token] for token in MESS3.sample(1, 60_000).tokens[0])
    process = pk.fit_hmm(text, 3, method="baum_welch", restarts=1, split_rounds=3).process
    assert process.shift_invariant and process.symbols == ("x", "y", "z")
    np.testing.assert_allclose(process.initial @ process.matrices[0], process.initial, atol=1e-3)
    assert kl_from_mess3(process) < 1e-3


@pytest.mark.parametrize("method", ["belief_net", "baum_welch"])
@pytest.mark.parametrize("split_states", [True, False])
def test_whole_sequences_of_unequal_length_keep_their_start(method, split_states):
    sequences = ["g" + "ab" * (1 + k % 7) for k in range(200)]
    process = pk.fit_hmm(sequences, 6, method=method, split_states=split_states, **QUICK).process
    assert not process.shift_invariant
    assert process.first_token[process.symbols.index("g")] > 0.98


@pytest.mark.parametrize("method", ["belief_net", "baum_welch", "spectral"])
def test_symbols_absent_from_training_stay_possible(method):
    training = MESS3.sample(100, 30).tokens
    found = pk.fit_hmm(training, 3, method=method, symbols=5, validation=[[0, 3, 1, 1]], **QUICK)
    assert np.isfinite(found.loss)
    assert np.isfinite(found.process.log_prob([4, 4, 3, 0])).all()
    assert any("never occur in training ('3')" in warning for warning in found.warnings)


def test_spare_states_give_no_nan():
    found = pk.fit_hmm(["ab" * 20] * 40, 12, dropout=0.1, **QUICK)
    assert found.loss < 0.02
    assert np.isfinite(found.process.transitions).all() and not found.states.isna().any(axis=None)


def test_noise_is_called_noise_and_fitting_stops_early():
    noise = np.random.default_rng(0).integers(6, size=(60, 30))
    found = pk.fit_hmm(noise, 12, method="baum_welch", steps=1000, split_states=False, restarts=1)
    assert "no better than single-symbol frequencies" in found.warnings[0]
    assert len(found.curve) < 200
    assert found.loss < found.curve["validation"].iloc[-1]


def test_the_plain_recipe_says_when_it_has_not_converged():
    found = pk.fit_hmm(MESS3.sample(99, 50), 3, method="baum_welch", split_states=False, steps=3)
    assert found.curve["step"].tolist() == [1, 2, 3]
    assert any("still falling after 3 steps" in warning for warning in found.warnings)


def test_a_seed_gives_one_fit_whatever_the_threads_and_leaves_them_as_they_were():
    tokens = pk.belief_net_process(8, n_states=16).sample(100, 30).tokens
    options, fits = QUICK | {"restarts": 2, "steps": 50}, []
    for threads in (1, 2):
        with threadpool_limits(threads, "blas"):
            before = threadpool_info()
            fits.append(pk.fit_hmm(tokens, 16, **options))
            assert threadpool_info() == before
    np.testing.assert_allclose(*(found.process.transitions for found in fits), atol=1e-12)
    assert pk.fit_hmm(tokens, 16, seed=1, **options).loss != fits[0].loss


def test_the_likeliest_path_is_hmmlearns(fit):
    hmm, peer = Tables(fit.process.initial, *fit.process.matrices), CategoricalHMM(3, n_features=3)
    peer.startprob_, peer.transmat_, peer.emissionprob_ = hmm
    tokens = MESS3.sample(1, 200, seed=3).tokens[0]
    np.testing.assert_array_equal(likeliest_path(hmm, tokens), peer.predict(tokens[:, None]))


def test_figures_show_awkward_symbols_as_text():
    found = pk.fit_hmm([["$x^$", "_a", "<b>", "\n"] * 10] * 30, 4, **QUICK)
    drawn = {kind: found.plot(kind) for kind in ("emission", "states")}
    assert all(png_bytes(figure, dpi=30) for figure in drawn.values())
    labels = {label.get_text() for label in drawn["emission"].axes[0].get_xticklabels()}
    assert labels == {r"\$x^\$", " _a", "<b>", "↵"}


def test_fitting_does_not_import_torch():
    code = (
        "import sys, probekit as pk; pk.fit_hmm('ab' * 99, 2, steps=1, split_rounds=1, restarts=1);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("n_states", "options", "message"),
    [
        (50, {}, "more than the data can support.*at most 15 states"),
        (range(1, 10**12), {}, "past the limit"),
        (0, {}, "n_states"),
        (2.5, {}, "n_states"),
        ([], {}, "n_states is empty"),
        (2, {"method": "baum-welch"}, "Did you mean 'baum_welch'"),
        (2, {"restarts": 0}, "restarts"),
        (2, {"learning_rate": 0}, "learning_rate"),
        (2, {"split_states": "no"}, "True or False"),
    ],
)
def test_bad_requests_are_refused(n_states, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.fit_hmm("abc" * 100, n_states, **options)
