"""What the loop in engine.py is made of."""
