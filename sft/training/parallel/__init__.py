"""What training on several ranks adds: shares of a step, sharded weights, and engines that act as one."""
