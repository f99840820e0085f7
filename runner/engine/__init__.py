"""The engines that run the networks: requests join a batch and leave it between steps."""
