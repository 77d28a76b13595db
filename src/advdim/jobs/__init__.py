"""Work that is keyed, stored and never done twice, and the pools that run it."""
