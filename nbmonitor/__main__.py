"""`python -m nbmonitor` is the `nbmonitor` command."""

from nbmonitor.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
