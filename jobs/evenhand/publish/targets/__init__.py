"""Delivery targets: places outside the home that are kept equal to the live lists.

`base.py` has the protocol, and `delivery.py` the functions through which publishing calls any
target. Each other file is one built-in target, and has an entry in `config/delivery.py`.
"""
