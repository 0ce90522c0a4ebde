"""The door for live networks: any `nn.Module`, a transformer-lens model or a Hugging Face one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from probekit.errors import ProbekitError, require_int
from probekit.models.model import Model
from probekit.models.transformer.adapter import Transformer
from probekit.models.transformer.network import Network
from probekit.models.wrapping.entries import describe_choices
from probekit.models.wrapping.faithfulness import check_faithful
from probekit.models.wrapping.hugging_face import HuggingFaceModel, is_encoder
from probekit.models.wrapping.lens import LensModel, is_instance, is_lens_model
from probekit.models.wrapping.plain_module import PlainModule
from probekit.models.wrapping.tapped import Tapped


def wrap(
    module: nn.Module,
    sites: Sequence[str] | None = None,
    *,
    bos: int | str | None = None,
    token_ids: Sequence[int | str] | None = None,
    context: int | None = None,
    time_first: bool | None = None,
    logits: bool | None = None,
    causal: bool = True,
) -> Model:
    """Make a model of a module that takes token ids. Only `train` ever changes the module.

    Args:
        module: Returns a tensor, a tuple, a dict or an object with `.logits`.
        sites: The submodules to read, by name. By default its recurrent layers and the members of
            its lists of blocks. Transformer-lens and Hugging Face models also have the sites of
            probekit's own transformer, such as `blocks.0.hook_resid_post`.
        bos: The token that starts every sequence, if the module was trained with one.
        token_ids: Its token for each of the process's symbols: ids or, with a tokenizer, strings.
        context: The most ids that it can read, BOS included, where it does not show that itself.
        time_first: Whether it takes ids as [time, batch]. By default small inputs find out.
        logits: Whether it returns logits that predict the next token. By default small inputs
            find out.
        causal: False for a module that is meant to look at later tokens. BERT and its kin are
            known to.

    Returns:
        The model. Whatever had to be guessed is in its `assumptions`.
    """
    _check_module(module)
    context = None if context is None else require_int("context", context, 2)
    inner = getattr(module, "_orig_mod", module)  # what torch.compile wraps
    if (is_lens_model(inner) or _is_hugging_face(inner)) and "_orig_mod" not in str(sites):
        module = inner
    model: Model
    if isinstance(module, Network):
        model = Transformer.around(module)
        model.max_positions = min(context or module.config.n_ctx, module.config.n_ctx)
    elif is_lens_model(module):
        model = LensModel(module, context)
    elif _is_hugging_face(module):
        model = HuggingFaceModel(module, context)
    else:
        model = PlainModule(module, context, time_first, logits)
    if time_first and not isinstance(model, PlainModule):
        raise ProbekitError(f"{model.name} takes ids as [batch, time]. Leave time_first out.")
    has_encoder = any(_is_hugging_face(m) and is_encoder(m.config) for m in module.modules())
    if logits is False or (has_encoder and not logits):  # an encoder's head fills in masks
        model.drop_logits()
    causal = causal and not has_encoder
    model = configured(model, bos=bos, token_ids=token_ids, sites=sites, causal=causal)
    model.announce_assumptions()
    return model


def configured(
    model: Model,
    *,
    bos: int | str | None,
    token_ids: Sequence[int | str] | None,
    sites: Sequence[str] | None,
    causal: bool,
) -> Model:
    """Return the model with the options that `wrap` and `load` share, and check its reading."""
    if token_ids is not None and (np.ndim(token_ids) != 1 or not len(token_ids)):
        raise ProbekitError(f"token_ids must be a list, one for each symbol, got {token_ids!r}.")
    model = model.translated(
        None if bos is None else model.token_id(bos),
        None if token_ids is None else [model.token_id(token) for token in token_ids],
    )
    if sites is not None and isinstance(model, Tapped):
        model = model.with_submodules([sites] if isinstance(sites, str) else list(map(str, sites)))
    model.default_sites = model.resolve_sites(sites)
    model.causal = model.causal and causal
    if isinstance(model, PlainModule):
        if sites is None:
            model.check_default_sites()
        for sentence in describe_choices(
            model.entry_choices, model.sites if sites is None else model.default_sites
        ):
            model.assume(sentence)
    if isinstance(model, Tapped):
        check_faithful(model)
        _note_unused_bos(model)
    return model


def _note_unused_bos(model: Tapped) -> None:
    usual = getattr(model.tokenizer, "bos_token_id", model.usual_bos)
    if not model.causal and model.symbols is None:
        return  # an encoder's ids come from its tokenizer, which adds the special ones
    if model.bos is None and isinstance(usual, int) and usual < (model.n_embeddings or 0):
        model.bos_note = (
            f"{model.name} has a BOS token, id {usual}, which is not put before sequences of ids. "
            f"Pass bos={usual} if it was trained with it. Texts get what its tokenizer adds."
        )
        model.assume(model.bos_note)


def _is_hugging_face(module: nn.Module) -> bool:
    return is_instance(module, "transformers", "PreTrainedModel")


def _check_module(module: nn.Module) -> None:
    if isinstance(module, Model):
        raise ProbekitError(f"{module.name} is a probekit model already. Use it as it is.")
    if not isinstance(module, nn.Module):
        raise ProbekitError(
            f"wrap() takes a torch.nn.Module, got {type(module).__name__}. Use load() for a "
            "checkpoint, or probe_activations() for arrays from another framework."
        )
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise ProbekitError("A TorchScript module takes no hooks. Wrap the original module.")
    if any(getattr(getattr(part, "_hf_hook", None), "offload", False) for part in module.modules()):
        raise ProbekitError(
            "accelerate has offloaded some of the module's weights, so they cannot be read or "
            "permuted. Load it with a device_map of GPUs alone, in a smaller dtype, or on the CPU."
        )
    if any(nn.parameter.is_lazy(p) or p.is_meta for p in module.parameters()):
        raise ProbekitError("The module has weights without values. Load its checkpoint first.")
