"""What a run is, and the files and results through which its stages work together."""
