"""Which format each weight gets, and how it is filled."""
