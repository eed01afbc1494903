"""`python -m jaxdsa`."""

from jaxdsa._src.training.cli import main

if __name__ == "__main__":
    main()
