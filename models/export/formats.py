"""A model as one file that runs without this project: torch.export (.pt2) or ONNX (.onnx)."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.errors import UserError, require
from ...utils.options import Size
from ..fuse import fuse_conv_bn
from .quantize import is_transformer, round_convolutions, write_quantized

METADATA = "podium.json"  # the extra file in a .pt2, or the metadata key in an .onnx
Exported = tuple[Callable[[Tensor], Tensor], dict[str, Any]]


def export_model(
    model: nn.Module,
    size: Size,
    metadata: dict[str, Any],
    path: Path,
    int8: Tensor | None = None,
    output_name: str = "logits",
) -> None:
    """The file takes float32 [any batch, metadata["channels"], *size] in 0-1.

    Given sample images as `int8`, an ONNX file computes in 8-bit integers.
    """
    onnx = is_onnx(path, needs=("onnx", "onnxscript"))
    model = fuse_conv_bn(copy.deepcopy(model).to("cpu", torch.float32))
    if int8 is not None and not is_transformer(model):
        round_convolutions(model, int8)
    for tensor in model.parameters():
        tensor.data = tensor.data.contiguous()  # The formats store channels-last weights badly.
    example = (torch.zeros(2, metadata["channels"], *size),)  # a batch of 1 would be fixed at 1
    shapes = torch.export.ShapesCollection()
    shapes[example[0]] = {0: torch.export.Dim.DYNAMIC}
    text = json.dumps(metadata)
    with quiet():
        program = torch.export.export(model, example, dynamic_shapes=shapes)
        if onnx:
            converted = torch.onnx.export(
                program, input_names=["images"], output_names=[output_name], verbose=False
            )
            assert converted is not None
            converted.model.metadata_props[METADATA] = text
            if int8 is None:
                path.write_bytes(converted.model_proto.SerializeToString())
            else:
                write_quantized(converted.model_proto, int8, is_transformer(model), path)
        else:
            program.example_inputs = None
            buffer = io.BytesIO()  # torch's own file writer aborts the process on a full disk
            torch.export.save(program, buffer, extra_files={METADATA: text})
            path.write_bytes(buffer.getbuffer())


def load_exported(path: Path) -> Exported:
    """The model as a function on CPU tensors, and its metadata. Open only files that you trust."""
    onnx = is_onnx(path, needs=("onnxruntime",))
    require(path.is_file(), f"{path}: no such file")
    try:
        with quiet():
            return load_onnx(path) if onnx else load_program(path)
    except Exception as error:  # each reader has its own errors
        raise UserError(f"{path} is damaged, or was not written by the export command") from error


def load_program(path: Path) -> Exported:
    extra = {METADATA: ""}
    module = torch.export.load(path, extra_files=extra).module().requires_grad_(False)
    return module, json.loads(extra[METADATA])


def load_onnx(path: Path) -> Exported:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])

    return run, json.loads(session.get_modelmeta().custom_metadata_map[METADATA])


def is_onnx(path: Path, needs: tuple[str, ...]) -> bool:
    """Check the file's format, and that the packages which ONNX `needs` are installed."""
    require(path.suffix in (".pt2", ".onnx"), f"{path}: the name must end in .pt2 or .onnx")
    if path.suffix == ".pt2":
        return False
    require(
        all(map(find_spec, needs)),
        f"{path}: ONNX needs the onnx extra: pip install onnx onnxscript onnxruntime",
    )
    return True


@contextmanager
def quiet() -> Iterator[None]:
    """The exporters warn about their own internals, which a user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
