"""The geographic models of Sánchez, Bellogín and Boratto (2023), which need the items' coordinates.

Each file is one model. `coordinates.py` has what they share, and `popgeonn.py` is the simplest.
"""
