"""Fast training, distillation and inference for remote-sensing scene classification."""
