"""`python -m numbaformer`."""

from numbaformer.cli import main

if __name__ == "__main__":
    main()
