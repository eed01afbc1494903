"""What training minimises. `loss.py` says what an objective is, and each other file holds one."""
