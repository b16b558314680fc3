"""Makes `python -m zyxc` the same as the `zyxc` command."""

from zyxc._cli import main

if __name__ == "__main__":
    main()
