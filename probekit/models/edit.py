"""A change to a model's activations, made on the way through a forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from probekit.errors import ProbekitError, require_int


@dataclass(frozen=True)
class Edit:
    """Replaces the activations x [n, t, d] at some positions of a site with `change(x)`.

    A recurrent state is edited one position at a time (t is 1), and the edit carries forward.

    Attributes:
        site: One of the model's `editable_sites`, or a component's short name.
        change: Returns a tensor that broadcasts to x's shape.
        start: The first position to edit, counted in the process's own tokens.
        stop: The position after the last. None edits to the end.
    """

    site: str
    change: Callable[[Tensor], Tensor]
    start: int = 0
    stop: int | None = None

    def check(self, length: int) -> None:
        if not callable(self.change):
            raise ProbekitError(
                "An Edit's change must be a function of the activations, such as lambda x: 0 * x."
            )
        require_int("An Edit's start", self.start, 0, length - 1)
        if self.stop is not None:
            require_int("An Edit's stop", self.stop, self.start + 1)

    def shifted(self, by: int) -> "Edit":
        """Return the same edit, that many positions later."""
        stop = None if self.stop is None else self.stop + by
        return replace(self, start=self.start + by, stop=stop)

    def covers(self, position: int) -> bool:
        return self.start <= position and (self.stop is None or position < self.stop)

    def apply(self, activations: Tensor) -> Tensor:
        edited = activations.clone()
        part = edited[:, self.start : self.stop]
        changed = self.change(part.clone())  # it may work in place
        try:
            part[:] = changed
        except (RuntimeError, TypeError) as error:
            got = list(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
            raise ProbekitError(
                f"The edit of {self.site} returned {got} for activations of shape "
                f"{list(part.shape)}. Return a tensor that fits the positions from start to stop."
            ) from error
        return edited
