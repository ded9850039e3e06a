"""The ids in the table of causes as a type, for programs that validate reports at run time."""

from typing import Any, Literal

from rankwatch.model.causes import CAUSES

KnownCause: Any = Literal[tuple(sorted(CAUSES))]
