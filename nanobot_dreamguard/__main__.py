"""The `dreamguard` command."""

import gc

lazy from nanobot_dreamguard.cli.app import app


def main() -> None:
    # A command is mostly imports, where garbage collection takes 20% of the time and frees nothing.
    gc.set_threshold(1_000_000)
    try:
        app(prog_name="dreamguard")
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
