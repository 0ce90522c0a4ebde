"""Each function checks that probekit and its peer agree, then returns both, to be timed."""

import numpy as np
import torch
from hmmlearn.hmm import CategoricalHMM
from sklearn.linear_model import LinearRegression, RidgeCV
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

import probekit as pk
from benchmarks.baum_welch import compare_baum_welch as baum_welch
from probekit.linear.ridge import PENALTIES
from probekit.processes.rows import make_rows
from probekit.processes.state_emitting import state_emitting

__all__ = ["activations", "baum_welch", "probe", "ridge", "sampling", "training"]

MESS3 = pk.mess3()


def papers_model():
    """The architecture of Shai et al., as ours and as a bridge, with the same weights."""
    model = pk.transformer(MESS3, n_heads=1)
    sizes = ("d_vocab", "n_ctx", "n_layers", "d_model", "n_heads", "d_head", "d_mlp", "act_fn")
    config = TransformerBridgeConfig(**{name: getattr(model.config, name) for name in sizes})
    bridge = TransformerBridge.boot_native(config, device="cpu")
    theirs = bridge.original_model.named_parameters()
    weights = {name.replace("._original_component", ""): value for name, value in theirs}
    model.network.load_state_dict({"head.bias": torch.zeros(3)} | weights)
    return model, bridge


def cached(bridge, tokens, sites):
    with torch.no_grad():
        cache = bridge.run_with_cache(torch.tensor(tokens), names_filter=list(sites))[1]
    return [cache[site] for site in sites]


def activations():
    model, bridge = papers_model()
    sites, words = model.default_sites, MESS3.prefixes(10).tokens

    def ours():
        rows = make_rows(MESS3, 10)
        return rows, [model.read(batch, sites).activations for batch in rows.batches()]

    rows, batches = ours()
    for site, expected in zip(sites, cached(bridge, words, sites), strict=True):
        found = torch.cat([batch[site] for batch in batches])
        torch.testing.assert_close(found, expected[rows.origin[rows.sequence], rows.position])
    return ours, lambda: cached(bridge, words, sites)


def probe():
    model, bridge = papers_model()

    def by_hand():
        words = MESS3.prefixes(10).tokens
        beliefs = MESS3.beliefs(words).reshape(-1, 3)
        sites = [x.flatten(0, 1).numpy() for x in cached(bridge, words, model.default_sites)]
        return [
            (LinearRegression().fit(x, beliefs), x, beliefs) for x in (*sites, np.hstack(sites))
        ]

    # By hand is the in-sample protocol, so that is where the two can be compared.
    ours = pk.probe(model, MESS3, protocol="in_sample", progress=False).table["mse"]
    theirs = [((fit.predict(x) - y) ** 2).mean() for fit, x, y in by_hand()]
    np.testing.assert_allclose(ours, theirs, rtol=0.01)
    return lambda: pk.probe(model, MESS3, progress=False), by_hand


def ridge():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 256))
    y = x @ rng.normal(size=(256, 3)) + 16 * rng.normal(size=(100_000, 3))
    alphas = [penalty * len(x) for penalty in PENALTIES if penalty]

    def ours():
        return pk.RidgeProbe().fit(x, y)

    def theirs():  # leave-one-out, its default and its fastest
        return RidgeCV(alphas=alphas).fit(x, y)

    np.testing.assert_allclose(ours().coef_, theirs().coef_, atol=0.01)
    return ours, theirs


def stored_activations(n_rows, width, n_sites=1, length=20):
    """Tokens, and the sites of five networks. Only the first holds more than recent tokens."""
    rng, batch = np.random.default_rng(0), MESS3.sample(n_rows // length, length)
    recent = [np.eye(3)[np.pad(batch.tokens, ((0, 0), (k, 0)))[:, :length]] for k in range(8)]

    def site(belief_scale):
        inputs = np.concatenate([belief_scale * batch.beliefs, *recent], axis=-1)
        mixing = rng.normal(size=(inputs.shape[-1], width)) / 2
        return np.tanh(inputs.astype(np.float32) @ mixing.astype(np.float32))

    return batch, [{f"site.{i}": site(scale) for i in range(n_sites)} for scale in (3, 0, 0, 0, 0)]


def wide(n_rows, width):
    batch, (model, *untrained) = stored_activations(n_rows, width)
    beliefs, alphas = batch.beliefs.reshape(-1, 3), [p * n_rows for p in PENALTIES if p]

    def ours():
        return pk.probe_activations(model, batch.tokens, MESS3, untrained=untrained, progress=False)

    def fit(network):  # in float64, as ours is
        return RidgeCV(alphas=alphas).fit(
            network["site.0"].reshape(-1, width).astype(float), beliefs
        )

    x = model["site.0"].reshape(-1, width)
    np.testing.assert_allclose(ours().readout().predict(x), fit(model).predict(x), atol=0.02)
    return ours, lambda: [fit(network) for network in (model, *untrained)]


def sampling():
    return _sampling(MESS3, 10_000, 100)


def sampling_a_product():
    return _sampling(pk.product([MESS3] * 5), 256, 32)


def _sampling(process, n, length):
    form = state_emitting(pk.HMM(process.transitions))
    peer = CategoricalHMM(process.n_states, n_features=process.n_symbols)
    peer.startprob_, peer.transmat_, peer.emissionprob_ = form[:3]

    def theirs():  # one long call, which is its faster way; it has no filtered beliefs to give
        return peer.sample(n * length, random_state=0)[0].reshape(n, length)

    def pair_frequencies(tokens):  # of the last factor
        pairs = 3 * (tokens[:, :-1] % 3) + tokens[:, 1:] % 3
        return np.bincount(pairs.ravel()) / pairs.size

    ours, allowed = process.sample(n, length).tokens, 5 / np.sqrt(n * length)
    np.testing.assert_allclose(pair_frequencies(ours), pair_frequencies(theirs()), atol=allowed)
    return lambda: process.sample(n, length), theirs


def training(steps=300):
    model, bridge = papers_model()
    tokens = MESS3.sample(8, 10).tokens
    torch.testing.assert_close(model.logits(tokens), bridge(torch.tensor(tokens)).detach())

    def plain_loop():
        optimizer = torch.optim.AdamW(bridge.parameters(), 1e-3, betas=(0.9, 0.98))
        for step in range(steps):
            batch = MESS3.sample(64, 10, seed=step)
            logits = bridge(torch.tensor(batch.tokens)).flatten(0, 1)
            targets = torch.tensor(batch.next_token, dtype=torch.float32).flatten(0, 1)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, targets).backward()
            torch.nn.utils.clip_grad_norm_(bridge.parameters(), 1.0)
            optimizer.step()

    # Ours is the whole call, so it also pays for measuring KL and keeping checkpoints.
    return lambda: pk.train(model, MESS3, steps, learning_rate=1e-3, progress=False), plain_loop
