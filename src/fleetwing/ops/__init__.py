"""Each operation's signature and its plain torch reference."""
