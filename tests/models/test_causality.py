import pytest
import torch

import probekit as pk
from probekit.models.causality import check_causal
from tests.models.modules import Lstm, Mixed, built

TOKENS = pk.mess3().sample(4, 12, seed=0).tokens


def check(mix, dtype=torch.float32):
    model = pk.wrap(built(Mixed, mix).to(dtype), logits=False, time_first=False)
    check_causal(model, TOKENS, ["out"])


def next_token(x):
    return torch.cat([x[:, 1:], 0 * x[:, :1]], dim=1)


def by_fourier(x):
    """A causal convolution, in which every input touches every output's rounding."""
    size = 2 * x.shape[1]
    kernel = torch.fft.rfft(0.9 ** torch.arange(x.shape[1], dtype=x.dtype), size)[:, None]
    return torch.fft.irfft(torch.fft.rfft(x, size, dim=1) * kernel, size, dim=1)[:, : x.shape[1]]


@pytest.mark.parametrize("size", [1, 1e-3, 1e-6])
def test_a_small_leak_is_found(size):
    with pytest.raises(pk.ProbekitError, match="at out at position 0 depend on later tokens"):
        check(lambda x: x + size * next_token(x))


def test_a_leak_is_found_under_a_large_offset_and_under_rounding():
    for mix in (
        lambda x: 1e4 + x + 1e-2 * next_token(x),
        lambda x: by_fourier(x + 1e-8 * x.flip(1)),
    ):
        with pytest.raises(pk.ProbekitError, match="later tokens"):
            check(mix)


@pytest.mark.parametrize("position", range(11))
def test_a_leak_at_one_position_is_found(position):
    def mix(x):
        return x + next_token(x) * (torch.arange(x.shape[1]) == position)[:, None]

    with pytest.raises(pk.ProbekitError, match=f"position {position} "):
        check(mix)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_is_no_alarm(dtype):
    x = torch.arange(96, dtype=dtype).sin().view(1, 12, 8)
    assert not torch.equal(by_fourier(x)[:, 0], by_fourier(x + 3 * (x == x[0, -1]))[:, 0])
    check(by_fourier, dtype)


def test_rounding_is_no_alarm_in_a_step_that_insists_on_float32():
    module = built(Mixed, lambda x: by_fourier(x.float()).to(x.dtype))
    check_causal(pk.wrap(module, logits=False), TOKENS, ["out"])


def test_other_sequences_and_chance_are_named():
    with pytest.raises(pk.ProbekitError, match="other sequences"):
        check(lambda x: x - x.mean(dim=0))
    generator = torch.Generator().manual_seed(0)
    with pytest.raises(pk.ProbekitError, match="two runs"):
        check(lambda x: x + torch.rand(x.shape, generator=generator))


def test_logits_that_look_ahead_are_refused_though_the_site_does_not():
    with pytest.raises(pk.ProbekitError, match="the logits at position 0"):
        check_causal(pk.wrap(built(Lstm, bidirectional=True)), TOKENS, ["embed"])


def test_a_bidirectional_transformer():
    model = pk.transformer(pk.mess3(), n_ctx=12, n_layers=1, attention_dir="bidirectional")
    with pytest.raises(pk.ProbekitError, match="causal=False"):
        check_causal(model, TOKENS, model.sites)
    check_causal(model, TOKENS[:, :1], model.sites)
    model.causal = False
    check_causal(model, TOKENS, model.sites)


def test_a_nan_weight_is_not_called_a_look_at_the_future():
    model = pk.transformer(pk.mess3(), n_layers=1, n_ctx=6)
    table = next(m for m in model.network.modules() if isinstance(m, torch.nn.Embedding))
    table.weight.data[2] = torch.nan
    with pytest.raises(pk.ProbekitError, match="not finite"):
        pk.probe(model, pk.mess3(), progress=False)
