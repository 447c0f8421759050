"""Catches gcc and cargo through their variables, where programs cannot be intercepted."""
