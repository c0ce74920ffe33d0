from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from podium.main import COMMANDS
from podium.models.config import TrainConfig
from podium.utils.cli import parse
from podium.utils.errors import UserError
from podium.utils.options import Options, option


@pytest.mark.parametrize(
    "name, forms, value",
    [
        ("image_size", ["64", 64, "64x64", [64, 64], np.int64(64)], (64, 64)),
        ("bands", ["3,2,1", [3, 2, 1], "3, 2, 1,"], (3, 2, 1)),
        ("mean", ["0.5", 0.5, (0.5,)], (0.5,)),
        ("lr", ["1", 1, 1.0], 1.0),
        ("data", ["a/b", Path("a/b")], Path("a/b")),
        ("fold", ["0", 0], "0"),
    ],
)
def test_text_json_and_python_values_give_one_config(name, forms, value):
    for form in forms:
        found = TrainConfig.of({name: form}).values()[name]
        assert found == value and type(found) is type(value)


@pytest.mark.parametrize(
    "name, value",
    [
        *[("epochs", 2.5), ("epochs", "two"), ("epochs", True), ("epochs", None), ("lr", "nan")],
        *[("optimizer", "lion"), ("resume", "no"), ("scale", "1,2,3"), ("metric", "f2")],
    ],
)
def test_a_wrong_value_is_refused_by_the_options_themselves(name, value):
    with pytest.raises(UserError, match=f"--{name} must be"):
        TrainConfig.of({name: value})


def test_an_option_that_a_stored_run_lacks_has_its_neutral_value():
    @dataclass(frozen=True)
    class Later(Options):
        merge: float = option(0.5, "a later default", neutral=0.0)

    assert (Later.of({}).merge, Later.stored({}).merge, Later.stored({"merge": 1}).merge) == (
        0.5,
        0,
        1,
    )


def test_help_opens_with_the_usual_options_and_the_default_networks_values(capsys):
    with pytest.raises(SystemExit):
        parse(["--help"], COMMANDS)
    text = " ".join(capsys.readouterr().out.split())
    first = text[: text.index("--val-data")]
    assert all(f"--{name} " in first for name in ("data", "arch", "epochs", "lr", "output-dir"))
    assert "16 for DINOv2, otherwise 32" in first and "for DINOv2, otherwise light" in first
