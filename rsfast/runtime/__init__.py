"""What every layer stands on: errors, files, the console, the device and graph capture."""
