"""File names in messages."""


def printable(name: str) -> str:
    r"""A file's name on one line of valid text, with escapes such as \n and \xff."""
    if name.isprintable():
        return name
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
