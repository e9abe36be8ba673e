"""One parameter's state: its options, its keys and its conversions."""
