"""Where a network looked: Grad-CAM (Selvaraju et al. 2016), or gradient size in transformers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backbones.dinov2 import ClassAndMean
from .backbones.merging import Merge
from .network import Network


def gradcam(model: Network, images: Tensor, classes: Tensor, exclusive: bool = True) -> Tensor:
    """Images [B, C, H, W] in 0-1 and a class for each -> maps [B, H, W] in 0-1.

    `exclusive` classes compete, so a logit counts against the mean of all; with a single logit,
    they are 0 and 1. Tags do not compete. No parameter gets a gradient.
    """
    training = model.training
    try:
        with torch.inference_mode(False):
            heat = coarse_heat(model.eval(), images.to(model.mean.device), classes, exclusive)
    finally:
        model.train(training)
    heat = F.interpolate(heat[:, None].float(), images.shape[2:], mode="bilinear")[:, 0]
    return (heat / heat.amax((1, 2), keepdim=True).clamp_min(1e-30)).to(images.device)


def coarse_heat(model: Network, images: Tensor, classes: Tensor, exclusive: bool) -> Tensor:
    *_, last, head = model.groups.values()
    *layers, pool = last.children()
    with torch.no_grad(), recorded_merges(model) as merges:
        x = model(images, stop=len(model.groups) - 2)
        if model.layout == "NCHW":
            x, layers = nn.Sequential(*layers)(x), []
    # x is a CNN's last map, or the tokens before a transformer's last block: after that block,
    # the patches no longer affect the class token.
    with torch.enable_grad():
        tokens = nn.Sequential(*layers)(x.requires_grad_())
        # A mean gives every patch the same gradient, whatever it shows.
        if isinstance(pool, ClassAndMean):
            tokens = torch.cat([tokens[:, :1], tokens[:, 1:].detach()], dim=1)
        logits = head(pool(tokens))
        if exclusive:
            logits = torch.cat([-logits, logits], dim=1) if logits.shape[1] == 1 else logits
            logits = logits - logits.mean(1, keepdim=True)
        chosen = logits.gather(1, classes.to(x.device, torch.int64, copy=True)[:, None])
        (gradient,) = torch.autograd.grad(chosen.sum(), x)
    if model.layout == "NCHW":
        return (x.detach() * gradient.mean((2, 3), keepdim=True)).sum(1).relu()
    # On tokens, Grad-CAM often lights up the background; the size of the gradient does not.
    if x.ndim == 4:  # A backbone of one group has no tokens to offer, so x is the image.
        return F.adaptive_avg_pool2d(gradient.norm(dim=1), 14)
    heat = (gradient[..., :-1] if merges else gradient).norm(dim=2, keepdim=True)
    for weights in reversed(merges):  # A merged token's heat is shared among its patches.
        heat = weights.mT @ heat
    return model.patch_map(heat, images.shape[2:])[:, 0]


@contextmanager
def recorded_merges(model: Network) -> Iterator[list[Tensor]]:
    """The weights of each token merge that runs meanwhile."""
    merges: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, Merge):
                hooks.enter_context(layer.register_forward_hook(lambda *x: merges.append(x[2][0])))
        yield merges
