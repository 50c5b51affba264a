"""Run `sft` from a checkout or as an image's entry point."""

from sft.cli import main

if __name__ == "__main__":
    main()
