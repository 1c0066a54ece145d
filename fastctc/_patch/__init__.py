"""`patch` and `unpatch`. Nothing imports this package until one of them is used."""
