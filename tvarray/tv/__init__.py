"""Total variation denoising with a certified error bound."""
