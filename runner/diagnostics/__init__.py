"""`compare` and `bench`: clients of the engines that check and time the backends."""
