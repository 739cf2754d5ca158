"""`python -m optrace`, which is the same as the `optrace` command."""

from optrace.cli import main

if __name__ == "__main__":
    main()
