"""What Gaussians and factor analysers share: their E-step, and conditioning on missing values."""
