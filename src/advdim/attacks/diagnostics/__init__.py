"""What kind of model this is, and whether its distances can be trusted."""
