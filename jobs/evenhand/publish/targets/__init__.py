"""Places outside the home that hold a copy of the live lists."""
