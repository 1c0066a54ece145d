"""`cross_entropy`, and the divisors that go with it."""
