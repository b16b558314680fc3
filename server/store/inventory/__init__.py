"""What tells a store's plans apart for people: the `outline` of each, its `labels`, and the `listing` of them."""
