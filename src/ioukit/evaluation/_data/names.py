"""Look up ids, names and paths."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ioukit._utils.typing import Array
from ioukit.evaluation._data.annotations import Id

ABSENT, AMBIGUOUS = -1, -2


def find_indices[Key: Hashable](queries: Iterable[Key], keys: Iterable[Key]) -> Array:
    """Return each query's index in `keys`, or ABSENT, or AMBIGUOUS if it occurs twice."""
    indices: dict[Key, int] = {}
    for index, key in enumerate(keys):
        indices[key] = AMBIGUOUS if key in indices else index
    return np.array([indices.get(query, ABSENT) for query in queries], np.int32)


def match_ids(ids: Sequence[Id], known_ids: Sequence[Id]) -> Array:
    """As `find_indices`, but 7 matches "7" if there is no exact match."""
    indices = find_indices(ids, known_ids)
    if (indices == ABSENT).any():
        indices = np.where(indices >= 0, indices, find_indices(map(str, ids), map(str, known_ids)))
    return indices


def normalize_unicode(name: Id) -> str:
    """macOS decomposes accents in file names, and an ASCII locale escapes their bytes."""
    text = str(name)
    if text.isascii():
        return text
    text = text.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", text)


def get_stem(name: Id) -> str:
    return normalize_unicode(name).rpartition("/")[2]


class PathIndex:
    """Finds the path with the longest suffix of components in common, then ignoring case."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = list(map(normalize_unicode, paths))
        self._directories = {path.rpartition("/")[0] for path in self._paths} - {""}
        self._by_path: dict[str, list[int]] = defaultdict(list)
        self._by_suffix: dict[str, list[int]] = defaultdict(list)
        self._by_folded_suffix: dict[str, list[int]] = defaultdict(list)
        for index, path in enumerate(self._paths):
            self._by_path[path].append(index)
            for suffix in _list_suffixes(path):
                self._by_suffix[suffix].append(index)
                self._by_folded_suffix[suffix.casefold()].append(index)

    def find(self, path: str, prefer_exact: bool) -> int:
        """Return an index, ABSENT or AMBIGUOUS.

        Without `prefer_exact`, "a" is ambiguous between "a" and "night/a".
        """
        path = normalize_unicode(path)
        matches = self._by_path.get(path) if prefer_exact else None
        # "night/a" is not "day/a" where both directories are known.
        is_anchored = path.rpartition("/")[0] in self._directories
        for suffix in [path] if is_anchored else _list_suffixes(path):
            matches = matches or self._by_suffix.get(suffix)
            matches = matches or self._by_folded_suffix.get(suffix.casefold())
        return ABSENT if not matches else matches[0] if len(matches) == 1 else AMBIGUOUS

    def find_by_stem(self, path: str) -> list[int]:
        return self._by_folded_suffix.get(get_stem(path).casefold(), [])


def _list_suffixes(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
