"""The dense detector's feature pyramid, made of the backbone's map and the pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....utils.box_ops import roi_align
from ....utils.options import Size

STRIDES = 8, 16, 32  # of the pyramid, in pixels
STRIDE = 16  # of the backbone's features
WIDE, NARROW, DETAIL = 96, 48, 16  # channels: at strides 16 and 32, at 8, and of the taps at 8
DROPOUT = 0.3  # of the backbone's channels, by which the head would soon know each image


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, gap: int = 1) -> nn.Module:
    """With GroupNorm, since BatchNorm over a few images gives away their classes."""
    padding = (kernel - stride + 1) // 2 * gap
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation=gap, bias=False)
    return nn.Sequential(layer, nn.GroupNorm(4, outputs), nn.ReLU(inplace=True))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")


def grids(size: Size) -> list[Size]:
    """The rows and columns of each level of the pyramid, finest first."""
    return [(size[0] // stride, size[1] // stride) for stride in STRIDES]


def cell_boxes(size: Size) -> Tensor:
    """[cells, 4]: the box of each cell of the pyramid, finest level first."""
    levels = []
    for stride in STRIDES:
        ys, xs = (torch.arange(0, side, stride) for side in size)
        corners = torch.cartesian_prod(ys, xs).flip(1)
        levels.append(torch.cat([corners, corners + stride], 1))
    return torch.cat(levels) / torch.tensor(size[::-1] * 2)


class Pyramid(nn.Module):
    """The backbone's map and the pixels -> a map at each of STRIDES."""

    def __init__(self, channels: int, bands: int, deep: bool) -> None:
        super().__init__()
        self.project = nn.Sequential(
            nn.Dropout2d(DROPOUT), nn.Conv2d(channels, WIDE + 4 * DETAIL, 1)
        )
        self.norm = nn.GroupNorm(4, WIDE)
        width = 64 if deep else 32
        self.pixels = nn.Sequential(conv(bands, width // 2, 4, 4), conv(width // 2, width, 4, 2))
        if deep:
            self.pixels.append(Residual(conv(width, width)))
        self.fine = conv(width + DETAIL, NARROW)
        self.down = conv(NARROW, WIDE, 2, 2)
        self.middle = Residual(conv(WIDE, WIDE))
        self.coarse = nn.Sequential(
            conv(WIDE, WIDE, 2, 2), Residual(conv(WIDE, WIDE)), Residual(conv(WIDE, WIDE, gap=2))
        )
        self.middle_up = Residual(conv(WIDE, WIDE))
        self.lateral = conv(WIDE, NARROW, 1)
        self.fine_up = Residual(conv(NARROW, NARROW))

    def forward(self, x: Tensor, images: Tensor, windows: Tensor | None) -> list[Tensor]:
        """With `windows` [B, 4], `images` are those views of the images that `x` was made of."""
        x = self.project(x)
        maps = [x[:, :WIDE], F.pixel_shuffle(x[:, WIDE:], 2)]
        if windows is not None:
            # A patch's channels say where in it an edge lies, and a flip would not turn them.
            # So the maps are warped only now, after that has been unpacked into finer cells.
            maps = [roi_align(m.float(), windows[:, None], m.shape[2:])[:, :, 0] for m in maps]
        wide, detail = (m.contiguous(memory_format=torch.channels_last) for m in maps)
        fine = self.fine(torch.cat([self.pixels(images), detail], 1))
        middle = self.middle(self.norm(wide) + self.down(fine))
        coarse = self.coarse(middle)
        middle = self.middle_up(middle + upsample(coarse))
        return [self.fine_up(fine + upsample(self.lateral(middle))), middle, coarse]
