"""From the user's files to batches of stored bytes."""
