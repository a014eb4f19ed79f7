"""Delivery targets: copies of the live lists outside the home, which are kept up to date.

`base.py` has the base class, and `delivery.py` the functions through which publishing calls any
target. Each other file is one built-in target, and has an entry in `config/delivery.py`.
"""
