"""Infer an attack family from the name of a signature or notice."""

import re
from functools import lru_cache

from sensord.schema.families import FAMILIES, NOVEL

_PATTERNS = sorted((family.alert_pattern, name) for name, family in FAMILIES.items() if family.alert_pattern)


@lru_cache(4096)
def infer_family(name: str, category: str = "") -> str:
    """Match the families' patterns against `name`, then against `category`. Default to `novel`."""
    for text in name, category:
        words = text.lower().replace("_", " ")
        for pattern, family in _PATTERNS:
            if re.search(pattern.expression, words):
                return family
    return NOVEL
