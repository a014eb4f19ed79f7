"""The re-rankers, one file each.

Start with `base.py`, which has the interface. `chain.py` fits and checks a list of them, and
`eqnet.py` is a short example.
"""
