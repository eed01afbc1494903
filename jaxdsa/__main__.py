"""`python -m jaxdsa`."""

from jaxdsa._src.commands.cli import main

if __name__ == "__main__":
    main()
