"""Workers on other machines, whatever starts them there. `transport.py` is all that they need."""
