"""What users have: folders, archives, tables and other tools' files, listed as labelled samples."""
