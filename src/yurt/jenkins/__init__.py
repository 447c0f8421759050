"""Exclusions the items in Jenkins' queue into workers."""
