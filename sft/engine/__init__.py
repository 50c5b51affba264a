"""What answers the prompts, how weights reach it, and where it runs."""
