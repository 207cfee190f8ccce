"""What the names of files and folders say: split, verdict and part."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from towers.data.io.lists import keyword, whole_number
from towers.errors import UserError

_SPLIT = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val|valid|validation|eval|evaluation|dev)"
    r"|(?P<test>test(?:ing)?|t10k))(?:set|data|list|split|labels)?"
)
_GOOD = re.compile(r"good|ok|okay|normal|pass|negative|defectfree|no[nt]?defect(s|ive)?")
_DEFECT = re.compile(r"defect(s|ive)?|bad|ng|nok|notok|fail|positive|abnormal|anomal(y|ies|ous)")
_ROLE = re.compile(
    r"(?P<rest>.*?)(?:(?:jpeg)?images?|imgs?(?:dir)?|(?P<masks>(?:seg|segmentation)?(?:masks?|labels?)"
    r"|annotations?|ann(?:dir)?|gt|groundtruth|segmentation(?:s|class)?))"
)
_FOLDER_WORD = re.compile(r"(?<=\w)[_\- ](dir|folder)$", re.IGNORECASE)  # As in normal_dir.
_FLAGS = {"0": 0, "false": 0, "no": 0, "n": 0, "1": 1, "true": 1, "yes": 1, "y": 1}


def split_named(text: str) -> str | None:
    match = _SPLIT.fullmatch(keyword(text))
    return match.lastgroup if match else None


def words(name: str) -> list[str]:
    """The words of a name such as "x_train", "trainX" or "t10k-images.gz", in lower case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_within(name: str) -> str | None:
    """The split that the last such word of a name stands for."""
    return next(filter(None, map(split_named, reversed(words(name)))), None)


def loose_split(name: str) -> str | None:
    """As `split_within`, and also with numbers that join the word, as in train2017."""
    return split_within(name) or split_within(re.sub(r"\d", " ", name))


def verdict_named(text: str) -> int | None:
    """0 for a word that means good, 1 for one that means defective."""
    word = keyword(text)
    return 0 if _GOOD.fullmatch(word) else 1 if _DEFECT.fullmatch(word) else None


def flag_of(text: str) -> int | None:
    """1 for a yes and 0 for a no, as numbers or words."""
    number = whole_number(text)
    return _FLAGS.get(keyword(text) if number is None else str(number))


def verdict_in(label: str) -> int | None:
    flag = flag_of(label)
    return verdict_named(label) if flag is None else flag


def verdict_of(label: str) -> int:
    if (verdict := verdict_in(label)) is None:
        raise UserError(f"unknown label {label!r}. Write good or defect, or 0 or 1.")
    return verdict


@dataclass(frozen=True)
class Place:
    """What the folders above a file say. `rest` are the folders that are no known word."""

    split: str | None
    verdict: int | None
    holds_masks: bool
    rest: tuple[str, ...]
    clash: str = ""  # Why its verdict is in doubt.

    @property
    def folder(self) -> str:
        """The folders that may stand for a part, or for a kind of defect."""
        return "/".join(self.rest)


def place_of(name: str) -> Place:
    return _place(name.rpartition("/")[0])


@lru_cache(maxsize=4096)
def _place(path: str) -> Place:
    split, verdict, holds_masks, rest = None, None, False, []
    for folder in filter(None, path.split("/")):
        word = keyword(_FOLDER_WORD.sub("", folder))
        role = _ROLE.fullmatch(word)
        word = role["rest"] if role else word  # As in "masks", "train_masks" or "good_images".
        if split_named(word):
            split = split or split_named(word)
        elif verdict_named(word) is not None:
            verdict = verdict_named(word)
        elif word or not role:
            rest.append(folder)
            continue
        holds_masks |= bool(role and role["masks"])
    return Place(split, verdict, holds_masks, tuple(rest))


def folder_of(name: str) -> str:
    return place_of(name).folder


def may_be_parts(places: Sequence[Place]) -> bool:
    """Beside good/ or below defect/, plain words name kinds of defect; parts carry numbers."""
    has_verdicts = any(place.verdict is not None for place in places)
    return not has_verdicts or all(re.search(r"\d", p.folder) for p in places if p.rest)


def stem_of(name: str) -> str:
    file = name.rpartition("/")[2]
    return (file.rpartition(".")[0] or file).lower()
