"""`python -m sft`, and `torchrun -m sft`."""

from sft.cli import main

main()
