"""Keeps everything that a killed training run needs in order to go on exactly."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from probekit import migrations
from probekit.errors import AnotherTrainingRun, ProbekitError
from probekit.models.checkpoints.store import (
    read_description,
    read_metadata,
    read_tensors,
    write_tensors,
)
from probekit.models.fingerprint import fingerprint as model_fingerprint
from probekit.models.fingerprint import has_fingerprint
from probekit.models.model import Model
from probekit.models.recurrent import Recurrent

RESUME_FILE = "resume.state"
SAVE_EVERY_SECONDS = 5.0
_MOST_TIME_SAVING = 0.1
_CHECKSUMMED = ("fingerprint", "progress", "untrained")
_CONVERTED = 2**62 + 1  # a converted run is recorded as if it began from this seed


class ResumeFile:
    """One file, replaced whole, with the weights, the optimiser and the random state."""

    def __init__(
        self, folder: Path, fingerprint: str, model: Model, optimizer: torch.optim.Optimizer
    ) -> None:
        self.path, self.fingerprint = folder / RESUME_FILE, fingerprint
        self.model, self.optimizer, self.untrained = model, optimizer, _described(model)
        self.outputs = model_fingerprint(model)  # before training changes them
        self.due = time.monotonic() + SAVE_EVERY_SECONDS

    def restore(self) -> dict[str, Any] | None:
        """Load the last save, and return the progress that was saved with it."""
        if not self.path.exists():
            if self.path.parent.is_file() or any(self.path.parent.glob("[!.]*")):
                raise ProbekitError(
                    f"{self.path.parent} already holds something else, and no {RESUME_FILE} to go "
                    "on from. Move it away to train from the start, or choose an empty folder."
                )
            return None
        with self._reading():
            read_metadata(self.path)
        description = read_description(self.path) or {}  # it may ask for a later probekit
        with self._reading():
            fingerprint, progress = description["fingerprint"], description["progress"]
            tensors = read_tensors(self.path)
            random_state = tensors["random/cpu"]
            untrained = description.get("untrained", {})  # the first release wrote neither
            checksum = tensors_digest(tensors, [fingerprint, progress, untrained])
            if description.get("checksum", checksum) != checksum:
                raise ProbekitError("The checksum differs.")
        # A later release may describe more of the same model.
        if fingerprint != self.fingerprint or not untrained.items() <= self.untrained.items():
            raise AnotherTrainingRun(
                f"{self.path.parent} holds another training run. To go on with it, start from the "
                "same untrained model with the same settings. Otherwise choose an empty folder."
            )
        if not has_fingerprint(self.model, description.get("outputs", {})):
            raise ProbekitError(
                f"{self.path.parent} holds the training of a model that has since changed: with "
                "the same weights it now computes something else. Undo the change to its code, or "
                "choose an empty folder."
            )
        self.model.network.load_state_dict(_under("network/", tensors))
        moments: dict[int, dict[str, torch.Tensor]] = {}
        for name, tensor in _under("optimizer/", tensors).items():
            index, key = name.split("/")
            moments.setdefault(int(index), {})[key] = tensor.clone()
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        torch.set_rng_state(random_state)
        device = self.model.device
        if device.type != "cpu" and (state := tensors.get(f"random/{device.type}")) is not None:
            torch.get_device_module(device.type).set_rng_state(state, device)
        return progress

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ProbekitError, KeyError) as error:
            raise ProbekitError(
                f"{self.path} is damaged: it is cut short, or not as probekit wrote it. Put back a "
                f"copy, or move the folder {self.path.parent} away to train from the start."
            ) from error

    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    def save(self, progress: dict[str, Any]) -> None:
        began = time.monotonic()
        tensors = {f"network/{name}": t for name, t in self.model.network.state_dict().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{k}": t for k, t in state.items() if t is not None}
        tensors["random/cpu"] = torch.get_rng_state()
        if (device := self.model.device).type != "cpu":
            backend = torch.get_device_module(device.type)
            tensors[f"random/{device.type}"] = backend.get_rng_state(device)
        saved = {"fingerprint": self.fingerprint, "progress": progress, "untrained": self.untrained}
        checksum = tensors_digest(tensors, list(saved.values()))
        write_tensors(self.path, tensors, saved | {"checksum": checksum, "outputs": self.outputs})
        took = time.monotonic() - began
        self.due = time.monotonic() + max(SAVE_EVERY_SECONDS, took / _MOST_TIME_SAVING)


def convert_earlier_run(
    model: Model, folder: Path, fingerprint: Callable[[Model, list[torch.Tensor] | None], str]
) -> bool:
    """If the folder's run began with an earlier form of the model's layer, make it resumable.

    The resume file is rewritten in today's form, once, and the model takes the run's architecture.
    `fingerprint(model, initial)` identifies the requested run, from these initial weights if given.
    """
    if not isinstance(model, Recurrent):
        return False
    path, is_fresh = folder / RESUME_FILE, model.training_length is None
    try:
        stored, tensors = read_description(path) or {}, read_tensors(path)
        earlier = migrations.earlier_architecture(model.architecture(), tensors)
        if earlier is None:
            return False
        todays = migrations.recurrent_architecture(earlier)
        twin = Recurrent.from_architecture(todays, _CONVERTED) if is_fresh else model.copy()
    except ProbekitError:  # there is no run, or it is damaged, which resuming reports
        return False
    untrained = stored.get("untrained", {})  # the first release did not record it
    if all(untrained.get(key, value) == value for key, value in earlier.items()):
        names = [name for name, _ in twin.network.named_parameters()]
        if (first := folder / f"step-{0:08d}.safetensors").is_file():
            start = safetensors.torch.load_file(first)  # as it was stored, and not converted
            initial = [start[name] for name in names if name in start]
            is_same_run = stored.get("fingerprint") == fingerprint(twin, initial)
            starts = (read_tensors(first), model.network.state_dict())
            is_same_run &= is_fresh or len({tensors_digest(x, None) for x in starts}) == 1
        else:  # a run folder's own task has been compared already
            is_same_run = (folder.parent / "task.toml").is_file()
        checksum = tensors_digest(tensors, [stored.get(k) for k in _CHECKSUMMED])
        if not is_same_run or stored.get("checksum", checksum) != checksum:
            return False
        described = {
            "fingerprint": fingerprint(twin, None),
            "progress": stored["progress"],
            "untrained": todays,
        }
        write_tensors(path, migrations.resume_tensors(earlier, tensors, names), described)
    elif not is_fresh or stored.get("fingerprint") != fingerprint(twin, None):
        return False  # otherwise it was converted before
    if is_fresh:
        model.blueprint, model.network = twin.blueprint, twin.network.to(model.device)
    return True


def _described(model: Model) -> dict[str, Any]:
    """Return, in JSON's types, what tells apart models whose trainable weights are alike."""
    frozen = {n: p.real > 0 for n, p in model.network.named_parameters() if not p.requires_grad}
    found = {"bos": model.bos, "symbols": model.symbols, "frozen": tensors_digest(frozen, None)}
    described = json.loads(json.dumps(found))
    with suppress(ProbekitError, TypeError):  # the user's own module or layer has no such record
        described |= json.loads(json.dumps(model.architecture()))
    return described


def tensors_digest(tensors: Mapping[str, torch.Tensor], description: Any) -> str:
    """Return a hash of every bit of the tensors, and of a description in JSON's types."""
    digest = hashlib.sha256(json.dumps(description).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _under(prefix: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
