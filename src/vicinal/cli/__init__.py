"""The `vicinal` command."""

import sys

from vicinal.extras import require_extra


def main() -> None:
    try:
        with require_extra("cli"):
            from vicinal.cli.app import app

        app()
    except (MemoryError, ModuleNotFoundError, OSError, ValueError) as error:
        sys.exit(f"vicinal: {error}")
