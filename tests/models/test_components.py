"""The names and order of components, on a model that only lists its sites."""

import pytest
import torch
from torch import nn

import probekit as pk
from probekit.models.model import Outputs

HEADS = [f"blocks.0.attn.hook_result.{head}" for head in range(11)]


class Listed(pk.Model):
    name, network = "listed", nn.Identity()
    sites = editable_sites = (
        *(f"blocks.{n}.hook_{site}" for n in (1, 0) for site in ("mlp_out", "attn_out")),
        *(f"blocks.{n}.hook_resid_{stage}" for n in (0, 1) for stage in ("pre", "mid", "post")),
        *(*sorted(HEADS), "hook_embed", "ln_final.hook_out"),
    )

    def _forward(self, ids, sites, edits):
        found = {site: torch.ones(*ids.shape, 1) for site in self.sites}
        found |= {edit.site: edit.apply(found[edit.site]) for edit in edits}
        return Outputs(None, {site: found[site] for site in sites})

    def _attention(self, ids):
        n, length = ids.shape
        return {"blocks.0": torch.full((n, 1, length, length), 1 / length)}


def test_components_come_in_the_order_of_writing_and_heads_stand_in_for_their_layer():
    model, heads = Listed(), [f"blocks.0.head.{head}" for head in range(11)]
    names = ["embed", *heads, "blocks.0.mlp", "blocks.1.attn", "blocks.1.mlp"]
    assert list(model.components) == names and model.missing_components is None
    assert list(model.components_before("blocks.0.hook_resid_pre")) == ["embed"]
    assert list(model.components_before("blocks.1.hook_resid_mid")) == names[:-1]
    with pytest.raises(
        pk.ProbekitError, match=r"not the residual stream.*blocks.1.hook_resid_post"
    ):
        model.components_before("ln_final.hook_out")


def test_short_names_are_read_and_edited():
    edits = [pk.Edit("blocks.0.head.3", torch.zeros_like, 1)]
    found = (
        Listed().run([[0, 1]], ["blocks.0.head.3", HEADS[3], "blocks.0.attn"], edits).activations
    )
    assert [x.flatten().tolist() for x in found.values()] == [[1, 0], [1, 0], [1, 1]]


def test_attention_drops_the_bos_and_runs_prefixes_alone_where_it_must():
    model = Listed().translated(bos=2)
    torch.testing.assert_close(model.attention([0, 1])["blocks.0"], torch.full((1, 1, 2, 2), 1 / 3))
    model.causal = False
    model = model.by_prefix()
    expected = torch.tensor([[1 / 2, 0], [1 / 3, 1 / 3]])
    torch.testing.assert_close(model.attention([0, 1])["blocks.0"][0, 0], expected)


def test_a_model_without_components_says_so():
    model = pk.recurrent(pk.mess3(), d_model=4)
    assert not model.components and "No embeddings" in model.missing_components
    with pytest.raises(pk.ProbekitError, match="cannot be split"):
        model.components_before(model.default_sites[0])
    with pytest.raises(pk.ProbekitError, match="No attention layer"):
        model.attention([0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Listed().run([0], edits=[pk.Edit("embed", torch.zeros(3))]), "must be a function"),
        (lambda: Listed().run([0], edits=[pk.Edit("embed", abs, -1)]), "start"),
        (lambda: Listed().run([0], edits=[pk.Edit("embed", abs, 1)]), "start is 1, past"),
        (lambda: Listed().run([0], edits=[pk.Edit("embed", abs, 0, 0)]), "stop"),
        (lambda: Listed().run([0], edits=[pk.Edit("embed", torch.Tensor.tolist)]), "returned list"),
        (lambda: Listed().run([0], edits=pk.Edit("embed", abs)), "must be a list"),
        (lambda: Listed().run([0], "blocks.0.heads.1"), "Did you mean 'blocks.0.head.1'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(pk.ProbekitError, match=message):
        call()
