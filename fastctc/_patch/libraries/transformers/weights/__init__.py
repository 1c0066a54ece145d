"""How the weights of a call's labels reach its loss.

A patched model takes them out of its keywords and puts them in a `Request`. The labels carry that
to the loss (labels.py), and remember their `Places` on the way. Under a patched trainer the loss
also has a `Share`, which says what to divide by. watched.py and unreduced.py see what a user's own
code does with the weights before the loss, and with the losses after it.
"""
