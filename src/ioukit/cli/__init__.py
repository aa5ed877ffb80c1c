"""The `ioukit` command."""

import sys
from importlib.util import find_spec


def main() -> None:
    """Run the command with `sys.argv`, or exit with a hint if the `cli` extra is missing."""
    missing = [name for name in ("typer", "rich", "matplotlib") if find_spec(name) is None]
    if missing:
        sys.exit(
            f"The ioukit command requires {', '.join(missing)}. Install the cli extra: "
            'run pip install ".[cli]" in the ioukit checkout.'
        )
    from ioukit.cli._app import run_app

    run_app()
