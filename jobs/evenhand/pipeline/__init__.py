"""What a run is, and the files and results through which its stages work together.

Takes a run through its stages: a night, or a comparison.
"""
