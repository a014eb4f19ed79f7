"""What `stages/publish.py` and `rollback` are made of: who may publish, and the copies."""
