"""`yurt build`: the compilers and linkers of someone else's build, run as steps."""
