"""CUDA against the CPU. These tests skip where there is no GPU."""

import numpy as np
import pandas as pd
import pytest
import torch

import probekit as pk
from probekit.linear.moments import Moments
from probekit.models.recurrent.layer_names import LAYERS
from probekit.training.resume import ResumeFile

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def small(kind, process):
    if kind == "transformer":
        return pk.transformer(process, n_layers=1, d_model=16)
    return pk.recurrent(process, kind, d_model=32)


@pytest.mark.parametrize("kind", ["transformer", *LAYERS])
def test_training_agrees_with_the_cpu_and_moves_nothing(kind):
    process, kl = pk.mess3(), {}
    random_state = torch.cuda.get_rng_state()
    for device in ("cpu", "cuda"):
        model = small(kind, process)
        kl[device] = pk.train(model, process, 5, length=6, optimizer="sgd", device=device).kl
        assert model.device.type == "cpu"
    assert kl["cuda"] == pytest.approx(kl["cpu"], rel=0.02)
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


@pytest.mark.parametrize("kind", ["transformer", "gru"])
def test_probing_agrees_with_the_cpu(kind):
    process, columns = pk.mess3(), ["r2", "untrained_r2", "history_r2"]
    model = small(kind, process)
    cpu, cuda = (pk.probe(model, process, length=6, device=d).table for d in ("cpu", "cuda"))
    pd.testing.assert_frame_equal(cuda[columns], cpu[columns], atol=2e-3)


def test_tracking_agrees_with_the_cpu():
    group = pk.group("S3")
    assert (
        pk.track(pk.exact_tracker(group), group, length=200, device="cuda").max_passing_length
        == 200
    )


def test_moments_of_float32_tensors_are_summed_in_float64():
    x = (1000 + np.random.default_rng(0).standard_normal((5000, 8))).astype(np.float32)
    found = Moments.of(torch.tensor(x, device="cuda"), x[:, :2]).covariance
    np.testing.assert_allclose(found, np.cov(x.astype(float).T, bias=True), atol=1e-11)


def test_a_run_stopped_on_cuda_goes_on_on_either_device(tmp_path, monkeypatch):
    def kl(folder, device):
        model = small("tanh", pk.mess3())
        return pk.train(model, pk.mess3(), 10, length=6, folder=folder, device=device).kl

    def stop_after_saving(self):
        if next(iter(self.optimizer.state.values()))["step"] > 4:
            raise KeyboardInterrupt
        return True

    for device in ("cuda", "cpu"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ResumeFile, "is_due", stop_after_saving)
            kl(tmp_path / device, "cuda")
        assert kl(tmp_path / device, device) == pytest.approx(kl(None, "cuda"), rel=0.02)
