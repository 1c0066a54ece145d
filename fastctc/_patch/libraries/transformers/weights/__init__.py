"""How the weights of a call's labels reach its loss."""
