"""Token merging (Bolya et al. 2023, arXiv:2210.09461): patches that look alike become one token.

Every image loses the same number of tokens, so shapes are fixed and nothing waits for a GPU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Merge(nn.Module):
    """Each odd token finds the most alike even one, and the closest pairs are averaged.

    The class token is left alone, and the tokens keep their order.
    """

    def __init__(self, fraction: float) -> None:
        super().__init__()
        self.fraction = fraction  # of the patches, at most a half

    def extra_repr(self) -> str:
        return repr(self.fraction)

    def count(self, tokens: int) -> int:
        return int((tokens - 1) * self.fraction)

    def forward(self, looks: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Gives each old token's weight in each new one [B, M, N], and the new sizes [B, M, 1].

        `looks` [B, N, C] are compared, and `sizes` [B, N, 1] count each token's patches.
        """
        tokens, count = looks.shape[1], self.count(looks.shape[1])
        looks = F.normalize(looks.detach().float(), dim=2)
        with torch.autocast(looks.device.type, enabled=False):  # In bf16, many pairs would tie.
            likeness, partners = (looks[:, 1::2] @ looks[:, 2::2].mT).max(2)
        chosen = likeness.topk(count).indices
        places = torch.arange(tokens, device=looks.device)
        # The token that each one goes into, and then that token's place among those that stay.
        owners = places.expand(looks.shape[0], -1)
        owners = owners.scatter(1, 1 + 2 * chosen, 2 + 2 * partners.gather(1, chosen))
        owners = ((owners == places).long().cumsum(1) - 1).gather(1, owners)
        weights = (owners[:, None] == places[: tokens - count, None]) * sizes.mT
        sizes = weights.sum(2, keepdim=True)
        return weights / sizes, sizes
