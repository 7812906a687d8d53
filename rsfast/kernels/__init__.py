"""Fast forms of operations whose meaning is written once, in plain PyTorch."""
