import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from podium.models.build import ModelOptions, build_model
from podium.models.fuse import fuse_conv_bn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def ours_from(tmp_path):
    """Randomise another library's network, and load it as a user's file would be loaded."""

    @torch.no_grad()
    def load(reference, arch, size, edit=dict):
        for tensor in reference.parameters():
            if tensor.ndim == 1:  # norms, biases and layer scales, which start as constants
                tensor.add_(torch.randn_like(tensor), alpha=0.1)
            elif not tensor.any():
                tensor.normal_(std=0.05)
        # With default statistics the signal fades, and any deep network outputs just its bias.
        norms = [layer for layer in reference.modules() if isinstance(layer, nn.BatchNorm2d)]
        reference.eval()
        for norm in norms:
            norm.train().momentum = 1.0
        if norms:
            reference(torch.rand(4, 3, *size) * 4 - 2)
        for norm in norms:
            variance = norm.eval().running_var
            variance.add_(variance.mean() * torch.rand_like(variance), alpha=0.1)
            norm.running_mean.add_(variance.sqrt() * torch.randn_like(variance), alpha=0.05)
        path = tmp_path / "weights.safetensors"
        save_file({k: v.contiguous() for k, v in edit(reference.state_dict()).items()}, path)
        model = build_model(ModelOptions(arch, str(path), head="mlp"), 2).eval()
        path.unlink()
        return model

    return load


@pytest.fixture
def assert_same():
    @torch.no_grad()
    def check(model, reference, size):
        """The model's backbone against `reference`, which takes normalised images."""
        images = torch.rand(2, 3, *size)
        images[1] *= torch.linspace(0, 1, size[1])
        expected = reference((images - model.mean) / model.std)
        assert (expected[0] - expected[1]).norm() > 3e-3 * expected.norm(), "the input is ignored"
        for form in (model, fuse_conv_bn(model)):
            assert (form(images, stop=-1) - expected).norm() < 1e-4 * expected.norm()

    return check
