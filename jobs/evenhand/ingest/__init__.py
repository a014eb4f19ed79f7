"""From the files that users have to checked events, and `init`'s proposal for reading them."""
