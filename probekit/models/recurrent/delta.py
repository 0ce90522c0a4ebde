"""The delta rule, whose transition is a product of generalised reflections.

Further dimensions: H = D/N heads, m updates for each token.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probekit.errors import require_int
from probekit.models.recurrent.layer import Inputs, RecurrentLayer
from probekit.models.recurrent.mamba import count_heads


class DeltaProduct(RecurrentLayer):
    """DeltaProduct (Siems et al. 2025). The state is [H, N, N]. In each head:

        S = (I - beta k k') S + beta k v', m times a token
        y = Wo S'q

    q and k have unit norm. beta is a sigmoid, doubled to allow negative eigenvalues.
    """

    affine, default_d_state = True, 16

    def __init__(
        self, d_model: int, d_state: int, *, n_updates: int = 2, negative_eigenvalues: bool = True
    ) -> None:
        super().__init__(d_model, d_state)
        self.heads, self.n_updates = count_heads(d_model, d_state), n_updates
        self.top_beta = 2.0 if negative_eigenvalues else 1.0
        require_int("n_updates", n_updates, 1, 16)
        self.to_q = nn.Linear(d_model, d_model, bias=False)
        self.to_k = nn.Linear(d_model, n_updates * d_model, bias=False)
        self.to_v = nn.Linear(d_model, n_updates * d_model, bias=False)
        self.to_beta = nn.Linear(d_model, n_updates * self.heads)
        self.out = nn.Linear(d_model, d_model, bias=False)

    def initial(self, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape[1], self.heads, self.d_state, self.d_state)

    def prepare(self, x: Tensor) -> Inputs:
        by_update = (self.heads, self.n_updates, -1)
        q = F.normalize(self.to_q(x).unflatten(-1, (self.heads, -1)), dim=-1)
        k = F.normalize(self.to_k(x).unflatten(-1, by_update), dim=-1)
        beta = self.top_beta * torch.sigmoid(self.to_beta(x).unflatten(-1, by_update))
        return q, k, self.to_v(x).unflatten(-1, by_update), beta

    def step(self, h: Tensor, *inputs: Tensor) -> Tensor:
        for k, v, beta in zip(*(tensor.unbind(2) for tensor in inputs[1:]), strict=True):
            error = v - (k[..., None] * h).sum(dim=-2)  # v - S'k
            h = torch.addcmul(h, (beta * k)[..., None], error[..., None, :])
        return h

    def read(self, h: Tensor, *inputs: Tensor) -> Tensor:
        q, *_ = inputs
        return (q[..., None] * h).sum(dim=-2).flatten(1)


class DeltaNet(DeltaProduct):
    """DeltaNet (Schlag, Irie and Schmidhuber 2021): one update for each token.

    S = (I - beta k k') S + beta k v'
    """

    def __init__(self, d_model: int, d_state: int, *, negative_eigenvalues: bool = True) -> None:
        super().__init__(d_model, d_state, n_updates=1, negative_eigenvalues=negative_eigenvalues)
