"""Which split a name stands for: a folder's, a file's, or a cell's in a table."""

import re
from collections.abc import Iterable
from pathlib import Path

from .names import words

_ROLES = r"(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?)|(?P<test>test(?:ing)?)"
_TAIL = r" ?(?:set|data|images|imgs|\d+)?"
_PLAIN = re.compile(rf"(?:.* )?(?:{_ROLES}){_TAIL}")
_ANYWHERE = re.compile(
    rf"(?<![a-z])(?:(?P<trainval>train ?val)|{_ROLES})(?:set|data|images)?(?![a-z])"
)
_FOLDER = re.compile(
    r"(?:.*[-_ ])?(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation|idate)?|dev)"
    r"|(?P<test>test(?:ing)?)|(?P<eval>eval(?:uation)?|h[eo]ld[-_ ]?out)"
    r"|(?P<pred>pred(?:ict|ictions?)?))(?:[-_ ]?(?:set|data|images|imgs|\d+))?",
    re.IGNORECASE,
)
_IN_CELLS = {
    "train": re.compile(r"trn?|train ?val"),
    "val": re.compile(r"dev(el|elopment)?( ?set)?|validate|validating|va|tun(e|ing)"),
    "test": re.compile(r"eval(uation)?( ?set)?|h[eo]ld ?out( ?set)?|te|tst|test [a-z]"),
}


def role_in(name: str | Path) -> str | None:
    """train, trainval, val or test, from the last word of a name or a path that is one."""
    parts = re.split(r"[\\/]", str(name))
    found = [match for part in parts for match in _ANYWHERE.finditer(words(part))]
    return found[-1].lastgroup if found else None


def beside_role(name: str) -> str:
    """The other words of a name: "dir" for train_dir and for test_dir."""
    return " ".join(_ANYWHERE.sub("", words(name)).split())


def plain_role(cell: str) -> str | None:
    match = _PLAIN.fullmatch(words(cell))
    return match.lastgroup if match else None


def cell_role(cell: str) -> str | None:
    """train, val or test, if a table's cell is a word for one of them."""
    others = (role for role, word in _IN_CELLS.items() if word.fullmatch(words(cell)))
    return plain_role(cell) or next(others, None)


def folder_role(name: str) -> str | None:
    """train, val, test, eval or pred, if a folder's name alone says so."""
    match = _FOLDER.fullmatch(name)
    return match.lastgroup if match else None


def sibling_roles(names: Iterable[str]) -> dict[str, str]:
    """train, val, test or pred, for those of the folders side by side that are splits.

    Names that differ only by a split's word are splits too, as train_dir and test_dir are. An
    "evaluation" or "holdout" is the test split, unless there is one already and no val.
    """
    names = list(names)
    roles = {name: role for name in names if (role := folder_role(name))}
    worded = {name: role.replace("trainval", "train") for name in names if (role := role_in(name))}
    trains = [name for name in worded if worded[name] == "train"]
    trains = [name for name in trains if name in roles] or trains
    held_out = [name for name in worded if worded[name] != "train"]
    shared = set(map(beside_role, trains)) & set(map(beside_role, held_out))
    roles = {n: worded[n] for n in trains + held_out if beside_role(n) in shared} | roles
    spare = "val" if "test" in roles.values() and "val" not in roles.values() else "test"
    return {name: spare if role == "eval" else role for name, role in roles.items()}
