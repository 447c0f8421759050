"""Turns the items in Jenkins' queue into workers."""
