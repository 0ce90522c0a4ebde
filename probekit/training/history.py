"""The result of training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from probekit.models.model import Model
from probekit.plots.curves import training_curves
from probekit.plots.tracking import curriculum_curve
from probekit.reporting.result import Plot, Result
from probekit.reporting.storage import NOT_STORED


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class History(Result):
    """How training went. `table` has the loss and KL(ideal ‖ model), in nats, by step.

    Without a process there is no ideal, and so no KL.
    For a group it also has `accuracy`, over all positions of full-length sequences, and the
    `length` that was being trained on. With `epoch_steps`, each epoch's row has `test_accuracy`,
    and the last row's loss, KL and accuracy are those of the restored best epoch.

    Attributes:
        checkpoints: The model at log-spaced steps, by step. Models are not saved with a result, so
            it is empty after `load_result`; `train(folder=...)` keeps them as files.
        finished_curriculum: Whether it passed the last length, or with `epoch_steps`, one test at
            that length. None if there was no curriculum.
    """

    key = "train"
    title = "Training"

    checkpoints: Mapping[int, Model] = field(default_factory=dict, metadata=NOT_STORED)
    finished_curriculum: bool | None = None

    @property
    def kl(self) -> float:
        """The final KL to the ideal predictor, on sequences drawn for measuring."""
        if "kl" not in self.table:
            raise AttributeError("Training without a process has no KL. See table['loss'].")
        return float(self.table["kl"].iloc[-1])

    def shown_table(self) -> pd.DataFrame:
        return self.table.iloc[:: -max(1, len(self.table) // 6)].iloc[::-1]

    def plots(self) -> dict[str, Plot]:
        if "kl" not in self.table:
            caption = "Cross-entropy with the next token during training."
            return {"loss": Plot(caption, self._draw_loss)}
        curves = {"KL to the ideal predictor": self.table["kl"].to_numpy()}
        draw = partial(training_curves, self.table.index.to_numpy(), curves, ylabel="KL (nats)")
        plots = {"kl": Plot("KL to the ideal predictor during training. The optimum is 0.", draw)}
        if "accuracy" not in self.table:
            return plots
        columns = self.table.index, self.table["accuracy"], self.table["length"]
        caption = "Accuracy on full-length sequences, and the length being trained on."
        return {"accuracy": Plot(caption, partial(curriculum_curve, *columns))} | plots

    def _draw_loss(self, ax: Axes | None = None) -> Axes:
        loss = {"Loss": self.table["loss"].to_numpy()}
        ax = training_curves(self.table.index.to_numpy(), loss, ylabel="Loss (nats)", ax=ax)
        ax.set_yscale("linear")  # unlike KL, it does not fall towards zero
        return ax

    def record(self) -> dict[str, Any]:
        score = "kl" if "kl" in self.table else "loss"
        record = {score: float(self.table[score].iloc[-1]), "steps": self.table}
        if self.finished_curriculum is not None:
            record["finished_curriculum"] = self.finished_curriculum
        return record
