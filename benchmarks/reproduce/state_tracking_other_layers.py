"""State tracking beyond the table of Chung, Choi and Kim (2026): other layers, and larger groups.

    python benchmarks/reproduce/state_tracking_other_layers.py

Each cell is one model with seed 0, and passes its lengths by batches.
Each line is printed as it is finished.
"""

from itertools import product

import torch

import probekit as pk

ON_LARGER_GROUPS = ("tanh", "state_gated", "token_gated", "negative_mamba", "mamba3")
OTHER_LAYERS = ("gru", "lstm", "s4d", "deltanet", "deltaproduct", "pd_ssm")
NONLINEARITIES = ("relu", "max", "min", "groupsort", "layernorm", "sphere")
# These hold or build a matrix at each step, which costs several times more, so they get fewer.
MATRIX_STATES = {"mamba3": 16, "s4d": 8, "deltanet": 16, "deltaproduct": 16, "pd_ssm": 16}


def entry(name: str, group_name: str, n_layers: int) -> str:
    """The max passing length and the verdict; or 0, and the length that training reached."""
    group, (layer, _, phi) = pk.group(group_name), name.partition("+")
    model = pk.recurrent(
        group, layer, n_layers=n_layers, d_model=32, nonlinearity=phi or None,
        d_state=MATRIX_STATES.get(layer, 64 if group_name == "S3" else 128),
    )  # fmt: skip
    steps = 2000 if layer in MATRIX_STATES else 4000
    rate = 1e-2 if layer in MATRIX_STATES or layer == "negative_mamba" else 5e-3
    history = pk.train(
        model, group, steps, batch_size=64, learning_rate=rate, schedule="cosine",
        pass_streak=steps // 40, checkpoints=0, device="cpu", progress=False,
    )  # fmt: skip
    if not history.finished_curriculum:
        return f"0 ({model.training_length})"
    result = pk.track(model, group, device="cpu", progress=False)
    return f"{result.max_passing_length} {result.verdict}"


def main() -> None:
    torch.set_num_threads(1)
    on_s3 = product([*OTHER_LAYERS, *(f"linear+{phi}" for phi in NONLINEARITIES)], ["S3"])
    for name, group in [*product(ON_LARGER_GROUPS, ["C2xC4", "A4"]), *on_s3]:
        print(name, group, " / ".join(entry(name, group, n) for n in (1, 2)), flush=True)


if __name__ == "__main__":
    main()
