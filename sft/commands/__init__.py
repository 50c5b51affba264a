"""One file a command. Each only puts the parts in order."""
