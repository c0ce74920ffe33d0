"""The labels of one split's folder: from a level of its sub-folders, or from its file names."""

import re

from ...utils.errors import UserError, require, some_of
from .base import DataOptions
from .folders import Folder
from .layout_advice import describe_boxes, layout_advice, split_tables
from .names import composed, natural_key

Dirs = dict[str, tuple[str, ...]]  # for each file, the folders above it, without split folders

_UNLABELLED = re.compile(
    r"(.*[-_ ])?((un|non|not)[-_ ]?(labell?ed|annotated)|unsup(ervised)?|to[-_ ]?label)"
    r"([-_ ].*|\d+)?",
    re.IGNORECASE,
)
_MAYBE_UNLABELLED = re.compile(
    r"_*(un(known|sorted|classified|categori[sz]ed)|no[-_ ]?labels?)_*", re.IGNORECASE
)
_STORAGE = re.compile(
    r"(jpeg)?images([-_ ]?\d+)?|imgs|.*part[-_ ]?\d+|(batch|chunk|fold|shard)[-_ ]?\d+",
    re.IGNORECASE,
)


def is_unlabelled(name: str) -> bool:
    return bool(_UNLABELLED.fullmatch(name))


def folders_above(folder: Folder) -> Dirs:
    return {file: tuple(composed(file).split("/")[:-1]) for file in folder.files}


def read_folder_labels(folder: Folder, dirs: Dirs, options: DataOptions) -> list[str]:
    """A label for each file of `dirs`. A folder that ends above the class level is a class too."""
    if options.label_pattern is not None:
        labels = labels_in_names(dirs, options.label_pattern)
        if unmatched := [file for file in dirs if file not in labels]:
            raise UserError(
                f"--label-pattern {options.label_pattern} finds no label in {len(unmatched)} of "
                f"the {len(dirs)} file names under {folder.path}: {some_of(unmatched)}"
            )
        return list(labels.values())
    level, depth = options.class_level or 1, max(map(len, dirs.values()), default=0)
    if not depth:
        problem = "has no class folders" if dirs else "holds no images"
        raise UserError(f"{folder.path} {problem}. {layout_advice(folder)}")
    require(
        level <= depth,
        f"--class-level {level} is too deep: {folder.path} has {depth} level(s) of folders",
    )
    parents = _parents(set(dirs.values()), level)
    if loose := [file for file, above in dirs.items() if above in parents]:
        raise UserError(
            f"{folder.path} has images beside its class folders, so they have no label: "
            f"{some_of(loose)}. Move them into a class folder, or away. {layout_advice(folder)}"
        )
    return [above[:level][-1] for above in dirs.values()]


def _parents(paths: set[tuple[str, ...]], level: int) -> set[tuple[str, ...]]:
    """The folders above the classes, where an image would have no label."""
    return {above[:at] for above in paths for at in range(min(level, len(above)))}


def labels_in_names(dirs: Dirs, pattern: str) -> dict[str, str]:
    """The label of each file whose name has one."""
    try:
        regex = re.compile(composed(pattern))
    except (re.error, OverflowError) as error:
        raise UserError(f"--label-pattern {pattern} is no regular expression: {error}") from error
    require(
        regex.groups,
        f"--label-pattern {pattern} has no group: put the label in brackets, as in '^([a-z]+)'",
    )
    matches = {file: regex.search(composed(file.rpartition("/")[2])) for file in dirs}
    return {file: match[1] for file, match in matches.items() if match and match[1]}


def read_folder_groups(folder: Folder, dirs: Dirs, column: str | None) -> list[str] | None:
    """With folders, the "columns" are their levels: in class/patient/1.png, 2 is the patient."""
    if not column:
        return None
    levels = [str(level + 1) for level in range(max(map(len, dirs.values()), default=0))]
    require(
        column in levels,
        f"--group-column {column} needs a label table, but {folder.path} is a folder. For groups "
        f"that are folders, give their level: {some_of(levels) or 'it has none'}",
    )
    return [above[: int(column)][-1] if above else "" for above in dirs.values()]


def require_one_reading(folder: Folder, dirs: Dirs, has_inner_splits: bool) -> None:
    """Stop unless the first level of folders plainly holds the classes."""
    paths = {above for above in dirs.values() if above}
    classes = sorted({above[0] for above in paths}, key=natural_key)
    if not classes:
        return
    if len(classes) == 1:
        raise UserError(
            f"training needs at least 2 classes, but {folder.path} has 1: {classes[0]}. "
            f"{layout_advice(folder)}"
        )
    if_classes = f"If {some_of(classes)} are the classes, pass --class-level 1"
    if boxes := describe_boxes(folder):
        raise UserError(f"{boxes}: to learn boxes, use train-detector. {if_classes}")
    if has_inner_splits or _has_rival_level(paths):
        raise UserError(_describe_levels(folder, paths, has_inner_splits))
    if any(map(_STORAGE.fullmatch, classes)) or (folder.prefix and split_tables(folder)):
        raise UserError(
            f"{folder.path} may not hold a folder for each class. {if_classes}. "
            f"{layout_advice(folder)}"
        )
    for name in filter(_MAYBE_UNLABELLED.fullmatch, classes):
        raise UserError(
            f"{folder.path / name} could be a class, or images with no label. If it is a class, "
            "pass --class-level 1; if not, rename it to unlabelled or move it away"
        )


def _has_rival_level(paths: set[tuple[str, ...]]) -> bool:
    """Not so for cat/images/ with dog/images/, nor for cat/cat/ with dog/dog/."""
    classes = {above[0] for above in paths}
    # As with cat/thumbnails/ and dog/thumbnails/, beside the photos themselves.
    extras = [above[1:] for above in paths if len(above) > 1 and above[:1] in paths]
    if len(set(extras)) < len(extras):
        return True
    for level in range(1, max(map(len, paths))):
        deep = [above for above in paths if len(above) > level]
        renamed = {above[level] for above in deep if above[level] != above[0]}
        if renamed and (len({above[level] for above in deep}) > 1 or renamed & classes):
            return True
    return False


def _describe_levels(folder: Folder, paths: set[tuple[str, ...]], has_inner_splits: bool) -> str:
    depth = max(map(len, paths))
    lines = [f"{folder.path} has folders within folders. Say which level holds the classes:"]
    for level in range(1, depth + 1):
        names = sorted({above[:level][-1] for above in paths}, key=natural_key)
        if len(names) > 1 and paths.isdisjoint(_parents(paths, level)):
            lines.append(f"  --class-level {level} gives {len(names)} classes: {some_of(names)}")
    if has_inner_splits:
        lines.append("The split folders among them are then read as splits.")
    if depth > 1:
        lines.append(
            "If a level holds patients or the like, keep each on one side with --group-column and "
            "that level's number. If the folders are copies or variants of one set, pass just one "
            "as --data, or move the others away."
        )
    return "\n".join(lines)
