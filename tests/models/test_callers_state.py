"""The settings that a caller has made in torch change no answer, and are as they were after."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
import transformers
from torch.nn.utils import clip_grad

import probekit as pk
from probekit.models.causality import check_causal
from probekit.training.resume import ResumeFile
from tests.models.modules import Lstm, built
from tests.models.test_hugging_face import language_model

pytestmark = pytest.mark.filterwarnings("ignore::probekit.ProbekitWarning")
MESS3 = pk.mess3()
TOKENS = MESS3.sample(4, 6, seed=0).tokens
STATES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "default device": lambda: torch.device("meta"),
}
MAKERS = {
    "transformer": (lambda: None, lambda _: pk.transformer(MESS3, n_layers=1, d_model=8)),
    "recurrent": (lambda: None, lambda _: pk.recurrent(MESS3, d_model=8)),
    "belief net": (lambda: None, lambda _: pk.BeliefNet(2, 3, seed=0).as_model()),
    "module": (lambda: built(Lstm), pk.wrap),
    "hugging face": (language_model, lambda network: pk.wrap(network, token_ids=[3, 4, 5])),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_training_reading_and_twins_are_the_same_in_any_state(kind):
    def answers(state):
        build, make = MAKERS[kind]
        network = build()
        with state():
            model = make(network)
            history = pk.train(model, MESS3, 2, length=4, checkpoints=1, progress=False)
            check_causal(model, TOKENS, model.default_sites)
            models = [model, model.untrained(0), *history.checkpoints.values()]
            models += [model.reinitialised(0)] if model.has_fresh_twins else []
            return [each.run(TOKENS, model.default_sites) for each in models]

    expected = answers(nullcontext)
    for name, state in STATES.items():
        torch.testing.assert_close(answers(state), expected, atol=0, rtol=0, msg=name)


def test_a_module_built_in_inference_mode_is_read_but_not_trained():
    with torch.inference_mode():
        model = pk.wrap(Lstm())
    assert model.untrained(0).logits(TOKENS).isfinite().all()
    with pytest.raises(pk.ProbekitError, match="inference_mode"):
        pk.train(model, MESS3, 1, progress=False)


@contextmanager
def switching_often():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def test_threads_that_share_a_module_get_the_serial_answers():
    model = pk.wrap(built(Lstm))

    def job(seed):
        tokens, edits = MESS3.sample(3, 5, seed).tokens, [pk.Edit("lstm", lambda x: x * seed)]
        return model.run(tokens, "lstm", edits), model.untrained(seed).logits(tokens)

    with switching_often(), ThreadPoolExecutor(3) as pool:
        together = list(pool.map(job, range(12)))
    torch.testing.assert_close(together, [job(seed) for seed in range(12)], atol=0, rtol=0)
    assert model.network.training and torch.backends.mha.get_fastpath_enabled()


def test_training_clips_gradients_on_a_device_without_foreach(monkeypatch):
    for name in ("_device_has_foreach_support", "_has_foreach_support"):  # as on MPS
        monkeypatch.setattr(clip_grad, name, lambda *_: False)
    assert len(pk.train(pk.recurrent(MESS3, d_model=4), MESS3, 1, progress=False).table) == 2


def rwkv():
    sizes = {"vocab_size": 3, "hidden_size": 8, "num_hidden_layers": 2, "context_length": 8}
    network = built(transformers.RwkvForCausalLM, transformers.RwkvConfig(**sizes, rescale_every=1))
    for weight in network.parameters():
        weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    return network


def test_rwkv_is_read_as_it_trains_whatever_mode_it_last_ran_in():
    network, ids = rwkv(), torch.tensor(TOKENS)
    expected = network(ids, output_hidden_states=True).hidden_states[0]
    own = network.eval()(ids).logits  # which divides its weights
    found = pk.wrap(network).activations(TOKENS)["blocks.0.hook_resid_post"]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(network.state_dict(), rwkv().state_dict(), atol=0, rtol=0)
    assert torch.equal(network(ids).logits, own)


def test_rwkv_resumes(tmp_path, monkeypatch):
    def stop(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    def trained(**options):
        model = pk.wrap(rwkv())
        pk.train(model, MESS3, 4, length=3, batch_size=4, checkpoints=0, progress=False, **options)
        return model.network.state_dict()

    monkeypatch.setattr(ResumeFile, "is_due", lambda self: True)
    with pytest.raises(KeyboardInterrupt):
        trained(folder=tmp_path, callback=stop)
    torch.testing.assert_close(trained(folder=tmp_path), trained(), atol=0, rtol=0)


def test_mamba_2_is_read_in_short_chunks_and_within_the_budget():
    sizes = {"vocab_size": 3, "hidden_size": 8, "num_hidden_layers": 1, "state_size": 2}
    config = transformers.Mamba2Config(**sizes, num_heads=8, head_dim=2, n_groups=1)
    network, ids, seen = transformers.Mamba2ForCausalLM(config).eval(), torch.arange(6) % 3, []
    model, mixer = pk.wrap(network), network.backbone.layers[0].mixer
    mixer.register_forward_pre_hook(lambda *_: seen.append(mixer.chunk_size))
    torch.testing.assert_close(model.logits(ids), network(ids[None]).logits)
    assert seen == [16, 256]
    assert model.batch_cells * 8 * 256 == 2**24  # each token meets a chunk's 256, in 8 heads
