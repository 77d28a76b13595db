"""Loading, the model contract, backbones and defenses."""
