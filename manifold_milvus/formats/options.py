"""The choices with which a file is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
Triangle = Literal["upper", "lower", "upper-no-diagonal", "lower-no-diagonal", "diagonal-first"]
Quaternion = Literal["xyzw", "wxyz", "xyzw-first", "wxyz-first"]
Family = Literal["square", "landmarks", "outlines", "pose", "rotation", "quaternion", "other"]


@dataclass(frozen=True)
class ReadOptions:
    """The choices that settle an ambiguous file. Each is an option of the command."""

    shape: Shape | None = None
    key: str | None = None
    columns: Sequence[str] = ()
    id_column: str | None = None
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    curves: bool = False
    missing: float | None = None
    triangle: Triangle | None = None
    unit_diagonal: bool = False
    fisher_z: bool = False
    ignore_labels: bool = False
    renumber: bool = False
    separator: Literal[",", ";", "|", "tab", "space"] | None = None
    quaternion: Quaternion | None = None
    euler: str | None = None
    degrees: bool = False
    unscaled: bool = False


@dataclass(frozen=True)
class WantedPoints(ReadOptions):
    """The options, with what the manifold says about a point. Outlines may differ in length."""

    rank: int = 2
    family: Family = "other"
    keeps_size: bool = False
    # The id column of a table of metadata, which the points' files may have too.
    joined_by: str | None = None

    @property
    def has_rotations(self) -> bool:
        return self.family in ("pose", "rotation", "quaternion")

    @property
    def has_rotation_matrix(self) -> bool:
        return self.family in ("pose", "rotation")

    @property
    def has_landmarks(self) -> bool:
        return self.family in ("landmarks", "outlines")

    def fits(self, shape: Shape) -> bool:
        if self.has_rotation_matrix and shape in ((3, 4), (4, 4)):
            return True
        if self.shape is not None:
            return shape == self.shape
        if len(shape) != self.rank:
            return False
        if self.rank != 2:
            return True
        if self.family == "square":
            return shape[0] == shape[1] > 1
        if self.has_landmarks:
            return shape[1] in (2, 3) and shape[0] > shape[1]
        return shape[0] >= shape[1]

    def __str__(self) -> str:
        if self.shape:
            return f"points of shape {self.shape}"
        if self.family == "square":
            return "square matrices"
        if self.has_landmarks:
            return "landmarks"
        return "vectors" if self.rank == 1 else "matrices"
