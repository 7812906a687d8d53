"""Which settings make two runs the same: all that change the result, and no others."""

import json
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from typing import Any, Self

from rsfast.runtime.files import digest


@dataclass(frozen=True)
class Identity:
    """Settings are JSON values and dataclasses. Of a dataclass, these fields do not count:

    - one at its default, which must be neutral, so that adding a field orphans no run;
    - one that its `unused()` names, since other fields have switched it off;
    - one that is `spent`, because its whole effect is among the other settings.
    """

    settings: dict[str, Any]
    spent: frozenset[str] = frozenset()

    def __or__(self, more: dict[str, Any]) -> Self:
        return replace(self, settings=self.settings | more)

    def as_json(self) -> dict[str, Any]:
        """In full, for people and for the report."""
        return json.loads(json.dumps(self.settings, default=vars))

    def digest(self) -> str:
        return digest(self._essence(self.settings, self.as_json()))

    def differences(self, stored: dict[str, Any]) -> list[str]:
        """The settings in which a stored run differs from this one."""
        own, theirs = (self._essence(self.settings, each) for each in (self.as_json(), stored))
        return [key for key in own | theirs if own.get(key) != theirs.get(key)]

    def _essence(self, like: Any, content: Any) -> Any:
        """What counts of `content`, which is JSON. `like` shows where that stands for a dataclass."""
        if isinstance(like, list) and isinstance(content, list) and len(like) == len(content):
            return list(map(self._essence, like, content))
        if not isinstance(content, dict):
            return content
        if not is_dataclass(like):
            inner = like if isinstance(like, dict) else {}
            return {key: self._essence(inner.get(key), each) for key, each in content.items()}
        neutral = {each.name: each.default for each in fields(like) if each.default is not MISSING}
        neutral = json.loads(json.dumps(neutral, default=vars))
        ignored = self.spent | getattr(like, "unused", frozenset)()
        counted = {
            key: each for key, each in content.items() if key not in ignored and each != neutral.get(key)
        }
        return self._essence(vars(like), counted)
