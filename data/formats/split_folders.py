"""A folder as a data set: its splits, and their labels."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...utils.errors import UserError, require, some_of
from .base import DataOptions, Source
from .folder_labels import (
    Dirs,
    folders_above,
    is_unlabelled,
    labels_in_names,
    read_folder_groups,
    read_folder_labels,
    require_one_reading,
)
from .folders import Folder
from .layout_advice import layout_advice
from .left_out import AS_IT_LIES, photos_only
from .roles import folder_role, sibling_roles

# valid/ beside invalid/ is a class, and so are covid_test/ and, beside bus/, train/.
_PLAIN_SPLIT = re.compile(r"(?!train|valid$|dev$)[a-z]+([-_ ]?(out|set|data|images|imgs|\d+))?")
_RELEASED_SPLIT = re.compile(
    r"(.*[-_ ])?(train(ing)?|val(id|idation)?|test(ing)?|pred(ict|ictions?)?)"
    r"([-_ ]?(set|data|images|imgs|\d+))?"
)


def from_folder(top: Folder, given: dict[str, Path], options: DataOptions) -> dict[str, Source]:
    """The training split, and each of "val" and "test" that lies in `top` and is not `given`."""
    found = _find_split_folders(top.unwrapped(), given, options)
    folder = found.pop("train")[0]
    inner = _inner_splits(folder, options)
    dirs = inner.pop("train")
    if options.class_level is None and options.label_pattern is None:
        require_one_reading(folder, dirs, bool(inner))
    splits = {"train": _source(folder, dirs, options)}
    classes = set(splits["train"].labels or ())
    if options.label_pattern is not None:
        require(
            len(classes) < len(dirs),
            f"--label-pattern {options.label_pattern} gives every image a class of its own: "
            f"{some_of(sorted(classes))}",
        )
    first_level = {above[0] for above in dirs.values() if above}
    for role in ("val", "test"):
        if role in given:
            continue
        beside = [each.unwrapped(first_level) for each in found.get(role, ())]
        parts = [(each, folders_above(each)) for each in beside]
        parts += [(folder, inner[role])] if role in inner else []
        parts = [part for part in parts if role == "val" or _has_labels(part[1], classes, options)]
        places = [part.prefix + next(iter(files)).rpartition("/")[0] for part, files in parts]
        require(
            len(parts) <= 1,
            f"{top.path} has several {role} folders: {some_of(places)}. "
            f"Choose one with --{role}-data",
        )
        for part, files in parts:
            splits[role] = _source(part, files, options)
            if classes.isdisjoint(labels := splits[role].labels or []):
                raise UserError(
                    f"the {role} split has classes that the training split lacks: "
                    f"{some_of(sorted(set(labels)))}. Pass its labels as --{role}-data. "
                    f"{layout_advice(part)}"
                )
    return splits


def from_held_out_folder(listed: Folder, train: Source, options: DataOptions) -> Source:
    """The folder that was passed as --val-data or --test-data."""
    top, notes = photos_only(listed, options)
    classes = set(train.labels or ())
    folder = top.unwrapped(classes, options.class_level or 1)
    dirs = folders_above(folder)
    if options.class_level and all(len(up) == 1 and up[0] in classes for up in dirs.values()):
        options = replace(options, class_level=1)  # Plain class folders, whatever training has.
    return replace(_source(folder, dirs, options), notes=notes)


def from_new_folder(listed: Folder, options: DataOptions) -> Source:
    """Any folder, to predict on. It has labels if an option says where, or if that is plain."""
    if not listed.files:
        raise UserError(f"{listed.path} holds no images. {layout_advice(listed)}")
    options = replace(options, group_column=None)
    top, notes = photos_only(listed, options)
    folder = top.unwrapped(levels=options.class_level or 1)
    inner = _inner_splits(folder, options)
    dirs = {file: above for part in inner.values() for file, above in part.items()}
    dirs = {file: dirs[file] for file in folder.files}
    if options.class_level is not None or options.label_pattern is not None:
        return replace(_source(folder, dirs, options), notes=notes)
    unlabelled = any(map(is_unlabelled, listed.unwrapped().children()))
    if len(folder.children()) > 1 and len(inner) == 1 and not unlabelled:
        with suppress(UserError):
            return replace(_source(folder, dirs, options), notes=notes)
    return Source(listed.files, [listed.root / file for file in listed.files])


def _source(folder: Folder, dirs: Dirs, options: DataOptions) -> Source:
    labels = read_folder_labels(folder, dirs, options)
    groups = read_folder_groups(folder, dirs, options.group_column)
    ids = [folder.prefix + file for file in dirs]
    return Source(ids, [folder.root / name for name in ids], labels, groups)


def _find_split_folders(
    top: Folder, given: dict[str, Path], options: DataOptions
) -> dict[str, list[Folder]]:
    """The folders in `top` for each role. With no training folder there, `top` itself is that."""
    children = top.children()
    named = sibling_roles(children)
    if options.class_level == AS_IT_LIES:
        named = {n: role for n, role in named.items() if _RELEASED_SPLIT.fullmatch(n.lower())}
    roles = {name: named.get(name) for name in children}
    taken = [
        name
        for name, child in children.items()
        if roles[name] in ("val", "test", "pred")
        and any(path.resolve().is_relative_to(child.path.resolve()) for path in given.values())
    ]
    trains = [children[name] for name in children if roles[name] == "train"]
    beside_other_splits = len(set(roles.values()) - {None}) > 1
    # Alone and flat, train/ is a class like bus/ and car/.
    if not trains or not (beside_other_splits or any(train.children() for train in trains)):
        rest = top.without({file for file in top.files if file.partition("/")[0] in taken})
        return {"train": [_without_stray_split(rest, options)]}
    others = [name for name in children if not roles[name]]
    require(
        beside_other_splits or not others,
        f"{trains[0].path} could be the training split, or a class beside {some_of(others)}. "
        "Pass that folder as --data, or rename it if it is a class",
    )
    require(
        len(trains) == 1,
        f"{top.path} has several train folders: {some_of([train.prefix for train in trains])}. "
        "Choose one with --data; if each is a class, move them into one folder named train",
    )
    found = defaultdict(list)
    for name, role in roles.items():
        if role and name not in taken:
            found[role].append(children[name])
    return found | {"train": [_without_stray_split(trains[0].unwrapped(), options)]}


def _without_stray_split(folder: Folder, options: DataOptions) -> Folder:
    """Refuse a split folder that would pass for a class."""
    if options.class_level != AS_IT_LIES and options.label_pattern is None:
        for name, child in folder.children().items():
            require(
                folder_role(name) in (None, "train") or not (_is_plain(name) or child.children()),
                f"{child.path} looks like a split, but lies among class folders. Pass it as "
                "--val-data or --test-data, move it away, or rename it if it is a class",
            )
    return folder


def _is_plain(name: str) -> bool:
    """Whether a name can only be that of a held-out split."""
    return bool(folder_role(name) and _PLAIN_SPLIT.fullmatch(name.lower()))


def _inner_splits(folder: Folder, options: DataOptions) -> dict[str, Dirs]:
    """The files of each role, for split folders at any depth, such as cat/train and cat/test."""
    dirs = folders_above(folder)
    if options.class_level == AS_IT_LIES:
        return {"train": dirs}
    siblings = defaultdict(set)
    for above in set(dirs.values()):
        for at, name in enumerate(above):
            siblings[above[:at]].add(name)
    roles: dict[tuple[int, str], str] = {}  # by depth and name, as some classes lack a split
    for parent, names in siblings.items():
        named = sibling_roles(names)
        paired = "train" in named.values() and len(set(named.values())) > 1
        roles |= {(len(parent), n): role for n, role in named.items() if paired or _is_plain(n)}
    parts: dict[str, Dirs] = defaultdict(dict, train={})
    for file, above in dirs.items():
        held_out = [roles[key] for key in enumerate(above) if roles.get(key, "train") != "train"]
        levels = tuple(key[1] for key in enumerate(above) if key not in roles)
        parts[held_out[0] if held_out else "train"][file] = levels
    return dict(parts)


def _has_labels(test: Dirs, classes: set[str], options: DataOptions) -> bool:
    """Not so for test/*.jpg, nor for test/unknown/*.jpg."""
    if options.label_pattern is not None:
        return bool(classes & set(labels_in_names(test, options.label_pattern).values()))
    names = {above[: options.class_level or 1][-1] for above in test.values() if above}
    return len(names) > 1 or bool(names & classes)
