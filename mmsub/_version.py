__version__ = "0.2.0"
# Releases with the same protocol work together. Release 0.1.0 counts as 1. Raise it with any change
# to the messages, or to what a site works out from an agreement: its questions, answers or plan.
PROTOCOL = 3
