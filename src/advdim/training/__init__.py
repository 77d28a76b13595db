"""Fine-tuning, adversarial training and the denoiser's training."""
