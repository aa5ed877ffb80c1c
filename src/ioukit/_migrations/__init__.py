"""Open what earlier releases stored. This module resolves the paths in their pickles."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED_MODULES = {
    "ioukit.evaluation.annotations": "ioukit._migrations.evaluation",
    "ioukit.evaluation.join": "ioukit._migrations.evaluation",
    "ioukit.evaluation.result": "ioukit._migrations.evaluation",
    "ioukit.evaluation.scoring": "ioukit._migrations.evaluation",
    "ioukit.evaluation.settings": "ioukit._migrations.evaluation",
    "ioukit.compat._hooks": "ioukit._migrations.adapters",
    "ioukit.measures.core": "ioukit.measures",
    "ioukit.measures.gaussian": "ioukit.measures",
    "ioukit.measures.later": "ioukit.measures",
    "ioukit.measures.modifiers": "ioukit.measures",
}
"""Each removed module, and the module that now has the names that pickles took from it."""


class _MovedModuleImporter:
    """Python consults it only after the standard finders fail."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED_MODULES[module.__name__])


def install_importer() -> None:
    sys.meta_path.append(_MovedModuleImporter())
