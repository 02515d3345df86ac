"""`python -m gradir`."""

from gradir.tools.commands import main

if __name__ == "__main__":
    raise SystemExit(main())
